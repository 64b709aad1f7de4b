"""What fits a device of a given size. Only the simulated one can be given any size."""

import json
import re

import pytest
import torch
from torch import nn

import ds_train
from tests.backends.funasr.test_families import family_recipe, with_steady_cif
from tests.cuda.on_device import cli_on, run_on
from tests.cuda.test_loop import SMALL_DEVICE, Clips, Greedy
from tests.support import tiny_whisper, toy
from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, assert_close, hook, ledger, metrics, weights

pytestmark = pytest.mark.matrix

ONE_AT_A_TIME = "++dataset_conf={batch_type:example,batch_size:1}"
# About 9M parameters. Below 8.4M, the engine's default buckets would be a larger share of the model than in a real one.
WIDE = (
    "++encoder_conf={output_size:256,linear_units:1024,num_blocks:8}",
    "++decoder_conf={linear_units:1024,num_blocks:2}",
    "++predictor_conf.idim=256",
    ONE_AT_A_TIME,
)


def wide(few, output, *overrides):
    return family_recipe(few, output, "paraformer", *WIDE, *overrides)


@pytest.fixture(scope="module")
def eleven(families):
    """The override to train on 11 utterances, which divide evenly among no number of ranks here."""
    return f"++train_data_set_list={families / 'val.jsonl'}"


def devices(count, memory):
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))), "SIMULATED_CUDA_MEMORY": str(memory)}


@pytest.fixture(scope="module")
def weights_bytes(tmp_path_factory, few):
    output = tmp_path_factory.mktemp("wide")
    cli(*wide(few, output, "++train_conf={max_steps:1,avg_nbest_model:0}")).ok()
    return sum(tensor.nbytes for tensor in weights(output / "model.pt").values())


def test_eight_ranks_train_a_model_that_fits_none_of_them(tmp_path, simulated, few, eleven, weights_bytes):
    def train(label, *overrides):
        options = ("--deepspeed_config=zero3", "++train_conf={max_epoch:2,keep_nbest_models:2,avg_nbest_model:2}")
        arguments = wide(few, tmp_path / label, eleven, *options, *overrides)
        return cli_on(simulated, *arguments, ranks=8, env=devices(8, 0.9 * weights_bytes))

    train("whole").ok()
    assert train("stopped", hook("SignalAt", step=3)).statuses == [143] * 8
    assert "resuming from" in train("stopped").ok().output
    assert_close(tmp_path / "stopped/model.pt", tmp_path / "whole/model.pt")

    first = weights(tmp_path / "stopped/model.pt.ep1")
    second = weights(tmp_path / "stopped/model.pt.ep2")
    assert not torch.equal(first["decoder.output_layer.weight"], second["decoder.output_layer.weight"])
    cli("export", tmp_path / "stopped", tmp_path / "export", "--checkpoint=model.pt.avg2").ok()
    assert_close(tmp_path / "export/model.pt", {name: (first[name] + second[name]) / 2 for name in first}, 1e-7)


def test_frozen_weights_are_sharded_too(tmp_path, simulated, few, eleven, weights_bytes):
    options = (eleven, "++freeze_param=encoder", "++train_conf.max_epoch=1", *PLAIN_SGD)
    run(with_steady_cif, *wide(few, tmp_path / "cpu", *options, "++train_conf.accum_grad=4")).ok()
    arguments = wide(few, tmp_path / "device", *options, "--deepspeed_config=zero3")
    cli_on(simulated, *arguments, ranks=4, env=devices(4, 0.9 * weights_bytes)).ok()
    assert_close(tmp_path / "device/model.pt", tmp_path / "cpu/model.pt", 1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--deepspeed_config=zero2"], "Use a higher stage"),
        (["--deepspeed_config=zero3_offload", "++train_conf.decode=true"], "out of memory for decoding"),
    ],
)
def test_start_up_says_what_cannot_fit(tmp_path, simulated, few, weights_bytes, options, words):
    finished = cli_on(simulated, *wide(few, tmp_path, *options), env=devices(2, 1.3 * weights_bytes))
    finished.refused(words)


def test_the_probe_counts_whispers_cache_for_decoding(tmp_path, simulated, whisper, corpus):
    config = json.loads((whisper / "config.json").read_text())
    positions = config["max_source_positions"] + config["max_target_positions"]
    one_window = 2 * config["decoder_layers"] * positions * config["d_model"] * 4
    arguments = tiny_whisper.tune(whisper, corpus, tmp_path, "++train_conf.decode_batch_size=65536")
    finished = cli_on(simulated, "check", *arguments, ranks=1, env=devices(1, 24_000 * one_window)).ok()
    assert "train_conf.decode_batch_size=16384 would fit" in finished.output


@pytest.mark.parametrize(("offloads", "room"), [(True, 0.7), (False, 3.5)], ids=["offloaded weights", "plain SGD"])
def test_start_up_does_not_refuse_what_fits(tmp_path, simulated, few, weights_bytes, offloads, room):
    zero = {"stage": 3}
    if offloads:
        zero |= {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": zero}))
    options = (
        "++optim=sgd",
        "++train_conf={max_epoch:1,avg_nbest_model:0}",
        "--deepspeed_config",
        tmp_path / "zero.json",
    )
    cli_on(simulated, *wide(few, tmp_path / "out", *options), ranks=1, env=devices(1, room * weights_bytes)).ok()
    assert metrics(tmp_path / "out", "train")[-1]["step"] == 4


class PrintsMemory(ds_train.Hook):
    def before_step(self, run):
        print(f"allocated: {torch.cuda.memory_allocated()}")


@pytest.mark.parametrize("stage", [0, 3])
def test_decoding_gives_its_memory_back(tmp_path, simulated, few, eleven, stage):
    options = (
        eleven,
        ONE_AT_A_TIME,
        f"--deepspeed_config=zero{stage}",
        "++train_conf={max_epoch:2,avg_nbest_model:0,decode:true}",
        "++train_conf.hooks=[{_target_:tests.cuda.test_memory.PrintsMemory}]",
    )
    printed = cli_on(simulated, *family_recipe(few, tmp_path, "transformer", *options)).ok().outputs[0]
    weights_bytes = sum(tensor.nbytes for tensor in weights(tmp_path / "model.pt").values())
    allocated = [int(size) for size in re.findall(r"allocated: (\d+)", printed)]
    assert "cer" in metrics(tmp_path, "val")[0]
    assert allocated[-1] == pytest.approx(allocated[2], abs=0.05 * weights_bytes)


class Hoarder(nn.Module):
    """Its activations take 40 kB an item, and stay on the device for as long as anything holds its graph."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        hidden = x.float()[:, None].expand(-1, 1000) * self.scale
        for _ in range(10):
            hidden = hidden.tanh()
        return hidden.mean(), {}, len(x)


def train_hoarder(output, config):
    model = Hoarder()
    data = [{"x": number / 500} for number in range(256)]
    options = {"optimizer": toy.SGD, "batch_size": 32, "accum_grad": 2, "max_epoch": 1}
    ds_train.train(model, data, data, output_dir=output, deepspeed_config=config, **options)
    return model.scale.item()


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2"])
def test_the_failed_batchs_tensors_are_freed_so_that_its_halves_fit(tmp_path, simulated, config):
    def memory_of(rank):
        launcher = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        return launcher | devices(2, [1e9, 1e6][rank])

    finished = run_on(simulated, train_hoarder, tmp_path / "small", config, env=memory_of).ok()
    assert "dataset_conf.batch_size=16 would fit" in finished.output
    assert finished.value == pytest.approx(run(train_hoarder, tmp_path / "cpu", config, ranks=2).value, abs=1e-6)


def train_greedy(output, max_epoch):
    data = Clips({"frames": length} for length in Clips.lengths)
    ds_train.train(Greedy(), data, output_dir=output, batch_type="length", batch_size="auto", max_epoch=max_epoch)


def test_auto_picks_a_batch_size_for_the_smallest_device_and_keeps_it(tmp_path, simulated):
    def memory_of(rank):
        return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"} | [{}, SMALL_DEVICE][rank]

    printed = run_on(simulated, train_greedy, tmp_path, 1, env=memory_of).ok().output
    chosen = int(re.search(r"batch_size=auto is (\d+)", printed)[1])
    assert 700 < chosen < 1000  # the small device has room for 1,000 frames
    assert "out of memory" not in printed
    assert ledger(tmp_path)["auto_batch_size"] == {"length": chosen}

    printed = run_on(simulated, train_greedy, tmp_path, 2).ok().output
    assert f"batch_size=auto stays {chosen}" in printed
    assert "has changed" not in printed
