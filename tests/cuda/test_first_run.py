"""What a first run on a GPU meets: its precision, its flags, and the ways in which its libraries fail."""

import pytest
import torch
from torch import nn

import ds_train
from ds_train import distributed
from ds_train.model.memory import in_halves_if_needed
from ds_train.model.passes import applied
from ds_train.model.precision import BF16_AUTOCAST, precision_passes
from tests.cuda.on_device import run_on
from tests.support import tiny_whisper, toy
from tests.support.processes import cli, command_line, run
from tests.support.runs import recipe

NO_ENGINE = "GET was unable to find an engine to execute this computation"
OUT_OF_MEMORY = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "CUDA error: out of memory",
    NO_ENGINE,
]


class Fails(nn.Linear):
    def __init__(self, message, most):
        super().__init__(1, 1)
        self.message, self.most = message, most

    def forward(self, x):
        if len(x) > self.most:
            raise RuntimeError(self.message)
        return super().forward(x.float()[:, None]).square().mean(), {}, len(x)


def train_with_auto(output, message, most):
    ds_train.train(Fails(message, most), [{"x": 1.0}] * 64, output_dir=output, batch_size="auto", max_epoch=1)


@pytest.mark.parametrize("message", OUT_OF_MEMORY)
def test_auto_finds_a_batch_size_whichever_library_runs_out(tmp_path, message):
    assert "batch_size=auto is 9:" in run(train_with_auto, tmp_path, message, 10).ok().output


def test_cudnns_error_is_shown_as_it_is_if_one_item_fails_too(tmp_path):
    finished = run(train_with_auto, tmp_path, NO_ENGINE, 0)
    assert f"RuntimeError: {NO_ENGINE}" in finished.output
    assert "out of memory" not in finished.output


def test_decoding_halves_a_batch_until_it_fits():
    def decode(items, most=3):
        if len(items) > most:
            raise torch.OutOfMemoryError
        return [-item for item in items]

    assert in_halves_if_needed(decode, range(11)) == [-item for item in range(11)]
    with pytest.raises(torch.OutOfMemoryError):
        in_halves_if_needed(lambda items: decode(items, most=0), range(4))


def which_are_lost_peers(*messages):
    distributed.initialize("gloo")
    return [distributed.lost_a_peer(RuntimeError(message)) for message in messages]


def test_only_some_of_nccls_errors_mean_a_dead_rank():
    full = "NCCL error: ncclSystemError: Error while creating shared memory segment /dev/shm/nccl-1"
    dead = "NCCL error: ncclRemoteError: A call failed possibly due to a network error or a remote process exiting"
    assert run(which_are_lost_peers, full, dead, ranks=2).value == [False, True]


def without_bf16(*arguments):
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation
    command_line(*arguments)


@pytest.mark.matrix
def test_bf16_is_refused_on_a_gpu_that_lacks_it(tmp_path, simulated, corpus):
    config = toy.zero_json(tmp_path, 1, bf16={"enabled": True})
    arguments = recipe(corpus, tmp_path / "out", "--deepspeed_config", config)
    run(without_bf16, *arguments, device="simulated").refused("asks for bf16", "use_fp16=true")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Linear(3, 4), nn.LSTM(4, 4)

    def forward(self, x):
        hidden = self.embed(x)
        packed = nn.utils.rnn.pack_padded_sequence(hidden, [5, 3])
        return hidden, self.lstm(packed, (hidden[:1], hidden[:1]))[0].data


def lstm_under_autocast():
    model, x = Recurrent().cuda(), torch.randn(5, 2, 3).cuda()
    with applied(model, precision_passes(BF16_AUTOCAST, x.device), x.device):
        hidden, actual = model(x)
    state = hidden[:1].float()
    expected = model.lstm(nn.utils.rnn.pack_padded_sequence(hidden.float(), [5, 3]), (state, state))[0].data
    return hidden.dtype, actual.detach().cpu(), expected.detach().cpu()


@pytest.mark.matrix
def test_a_recurrent_layer_runs_in_fp32_under_autocast(device):
    dtype, actual, expected = run_on(device, lstm_under_autocast, ranks=1).value
    assert dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected)


@pytest.mark.matrix
def test_a_new_whisper_run_takes_bf16_and_a_stored_one_keeps_its_precision(tmp_path, simulated, whisper, corpus):
    def tune(name, epochs, *overrides, **options):
        settings = (tiny_whisper.WITHOUT_DECODING, f"++train_conf.max_epoch={epochs}", *overrides)
        return cli(*tiny_whisper.tune(whisper, corpus, tmp_path / name, *settings, pack=True), **options).ok().output

    assert "bf16 autocast" in tune("new", 1, device="simulated")
    assert "bf16 autocast" in tune("new", 2)
    assert "fp32" in tune("asked", 1, "++train_conf.use_bf16=false", device="simulated")
    assert "fp32" in tune("stored", 1)
    assert "fp32" in tune("stored", 2, device="simulated")


def flags_after(*arguments):
    from ds_train.cli import main

    assert main(list(map(str, arguments))) == 0
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()


def test_evaluate_has_the_flags_of_validation(whisper, corpus):
    assert run(flags_after, "evaluate", whisper, corpus / "val.jsonl").value == (True, False)
