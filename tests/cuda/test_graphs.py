"""`train_conf.cuda_graphs` in whole runs, against the same runs without it."""

import json
import re

import pytest
import torch

import ds_train
from ds_train.utils import launcher
from tests.backends.funasr.test_families import family_recipe, in_fp32_without_dropout, with_steady_cif
from tests.cuda.on_device import cli_on, run_on
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, assert_close, hook, metrics

GRAPHS = "++train_conf.cuda_graphs=true"
# About ten batches of two to seven utterances, in a random order of shapes.
BATCHES = ("++dataset_conf={batch_size:600,batch_sampler:EspnetStyleBatchSampler}", *PLAIN_SGD)
ONCE = "++train_conf={max_epoch:1,avg_nbest_model:0}"


def arguments(families, output, name, *overrides):
    return family_recipe(families, output, name, *BATCHES, ONCE, *overrides)


def counting_replays(command, *arguments):
    """Run a command, and print how many graphs it replayed in training."""
    from ds_train.model.graphs.capture import GraphedModule

    call, replays = GraphedModule.__call__, []
    GraphedModule.__call__ = lambda *args: (replays.append(None), call(*args))[1]
    try:
        command(*arguments)
    finally:
        print(f"replays: {len(replays)}")


def replays_of(finished):
    return [int(re.search(r"replays: (\d+)", output)[1]) for output in finished.outputs]


def without_dropout(device, *arguments, command=in_fp32_without_dropout, **options):
    return run_on(device, counting_replays, command, *arguments, "++enable_tf32=false", **options).ok()


def assert_same_weights(device, actual, expected):
    assert_close(actual / "model.pt", expected / "model.pt", 1e-5 if device.is_simulated else 1e-4)


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("paraformer", 0),
        matrix("paraformer", 1),
        matrix("paraformer", 2),
        matrix("sensevoice", 0),
        matrix("sensevoice", 2),
        matrix("paraformer_lora", 0),
        matrix("bicif_paraformer", 0),
        matrix("contextual_paraformer", 0),
        matrix("seaco_paraformer", 0),
        matrix("fun_asr_nano", 1),
    ],
)
def test_graphs_give_the_eager_runs_weights(tmp_path, device, families, name, stage):
    options = (f"--deepspeed_config=zero{stage}", "++train_conf.accum_grad=2")
    without_dropout(device, *arguments(families, tmp_path / "eager", name, *options))
    finished = without_dropout(device, *arguments(families, tmp_path / "graphs", name, *options, GRAPHS))
    assert "without CUDA graphs" not in finished.output
    assert min(replays_of(finished)) >= 4
    assert re.search(r"CUDA graphs: \d+ captured and checked in \d+ s, which hold [\d.]+ .?B", finished.output)
    assert int(re.search(r"encoder: (\d+) shapes, which add \d+% of padding", finished.output)[1]) > 1
    assert_same_weights(device, tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.matrix
def test_a_deep_stack_with_frozen_blocks_gives_the_eager_runs_weights(tmp_path, device, families):
    frozen = ",".join(["encoder.encoders0", *(f"encoder.encoders.{number}" for number in range(11))])
    options = ("++encoder_conf.num_blocks=20", "++decoder_conf.num_blocks=3", f"++freeze_param='{frozen}'")
    for label, extra in (("eager", []), ("graphs", [GRAPHS])):
        finished = without_dropout(
            device, *arguments(families, tmp_path / label, "paraformer", *options, *extra), ranks=1
        )
    assert "without CUDA graphs" not in finished.output
    assert_same_weights(device, tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("stage", "sections"),
    [
        (0, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
        (2, {"bf16": {"enabled": True}}),
        (1, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
    ],
    ids=["bf16 autocast", "bf16 weights", "fp16 weights"],
)
@pytest.mark.parametrize("name", ["paraformer", "sensevoice"])
def test_graphs_replay_in_half_precision(tmp_path, device, families, name, stage, sections):
    device.require_bf16()
    config = ("--deepspeed_config", toy.zero_json(tmp_path, stage, **sections))
    losses = []
    for label, extra in (("eager", []), ("graphs", [GRAPHS])):
        command = arguments(families, tmp_path / label, name, *config, *extra)
        finished = run_on(device, counting_replays, with_steady_cif, *command, ranks=1).ok()
        losses.append(metrics(tmp_path / label, "train")[-1]["loss_avg_slice"])
    assert "without CUDA graphs" not in finished.output
    assert replays_of(finished)[0] >= 8
    assert losses[1] == pytest.approx(losses[0], rel=0.1)  # dropout is on, and draws for other shapes


@pytest.mark.matrix
def test_with_dropout_a_resume_is_exact_and_the_number_of_ranks_does_not_matter(tmp_path, device, families):
    def train(label, *overrides, ranks=device.ranks):
        options = (GRAPHS, f"++train_conf.accum_grad={2 // ranks}", "++enable_tf32=false", *overrides)
        return cli_on(device, *arguments(families, tmp_path / label, "paraformer", *options), ranks=ranks)

    train("whole").ok()
    assert set(train("stopped", hook("SignalAt", step=2)).statuses) == {143}
    assert "resuming from" in train("stopped").ok().output
    assert_close(tmp_path / "stopped/model.pt", tmp_path / "whole/model.pt", 0 if device.is_simulated else 1e-4)
    train("alone", ranks=1).ok()
    assert_same_weights(device, tmp_path / "alone", tmp_path / "whole")


@pytest.mark.matrix
def test_dropout_draws_new_masks_in_each_step(tmp_path, device, families, few):
    still = ("++optim_conf.lr=0.0", "++specaug=null", "++frontend_conf.dither=0", "++model_conf.sampling_ratio=0.0")
    one_batch = (f"++train_data_set_list={few / 'train.jsonl'}", "++dataset_conf={batch_size:9000,shuffle:false}")
    options = (GRAPHS, *still, *one_batch, "++train_conf.max_epoch=3")
    cli_on(device, *arguments(families, tmp_path / "on", "paraformer", *options), ranks=1).ok()
    without_dropout(device, *arguments(families, tmp_path / "off", "paraformer", *options), ranks=1)
    on, off = ({round(row["loss_avg_slice"], 4) for row in metrics(tmp_path / each, "train")} for each in ("on", "off"))
    assert (len(on), len(off)) == (3, 1)


def with_a_fault(fault, *arguments):
    """Plant a fault on the last rank, or let all ranks plan for only one batch."""
    from ds_train.backends.funasr.replacements import attention
    from ds_train.model.graphs.capture import GraphedModule
    from ds_train.startup import graphs

    is_last_rank = launcher.rank() == launcher.discover().world_size - 1
    as_bias, first_by_shape = attention._as_bias, {}

    def stale_bias(mask, dtype):
        bias = as_bias(mask, dtype)
        first = first_by_shape.setdefault(bias.shape, bias)
        return first if torch.cuda.is_current_stream_capturing() else bias

    def capture_too_much(*_):
        torch.empty(2 * torch.cuda.get_device_properties().total_memory, dtype=torch.uint8, device="cuda")

    if fault == "unforeseen shape":
        graphs._MOST_BATCHES_READ = 1
    elif is_last_rank and fault == "stale mask":
        attention._as_bias = stale_bias
    elif is_last_rank and fault == "sync":
        attention._as_bias = lambda mask, dtype: (mask.sum().item(), as_bias(mask, dtype))[1]
    elif is_last_rank:
        GraphedModule._check = capture_too_much
    in_fp32_without_dropout(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("stale mask", "off the eager result"),
        ("sync", "synchronizing"),
        ("memory", "do not fit in memory"),
        ("unforeseen shape", "has no graph for a batch of"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_with_one_warning(tmp_path, device, families, fault, words):
    without_dropout(device, *arguments(families, tmp_path / "eager", "paraformer"))
    command = arguments(families, tmp_path / "graphs", "paraformer", GRAPHS)
    finished = without_dropout(device, fault, *command, command=with_a_fault)
    [warning] = [line for line in finished.output.splitlines() if "without CUDA graphs" in line]
    assert words in warning
    *others, last = replays_of(finished)
    if fault != "unforeseen shape":
        assert last == 0
        assert all(others)
    assert_same_weights(device, tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.matrix
def test_graphs_give_way_if_they_would_take_the_memory_that_the_run_needs(tmp_path, simulated, families):
    count = "++train_conf.hooks=[{_target_:tests.support.simulated_cuda.hooks.Count}]"
    without_dropout(simulated, *arguments(families, tmp_path / "eager", "paraformer", count), ranks=1)
    peak = json.loads((tmp_path / "eager/device0.json").read_text())["peak_bytes"]
    command = arguments(families, tmp_path / "graphs", "paraformer", GRAPHS)
    finished = without_dropout(simulated, *command, ranks=1, env={"SIMULATED_CUDA_MEMORY": str(1.5 * peak)})
    assert "do not fit in memory" in finished.output
    assert "in halves" not in finished.output
    assert_close(tmp_path / "graphs/model.pt", tmp_path / "eager/model.pt")


class Unfreezes(ds_train.Hook):
    every_rank = True

    def before_step(self, run):
        run.model.encoder.encoders0.requires_grad_(run.progress.step != 1)


@pytest.mark.matrix
def test_a_hook_may_freeze_blocks_that_were_captured(tmp_path, simulated, families):
    freezing = "++train_conf.hooks=[{_target_:tests.cuda.test_graphs.Unfreezes}]"
    for label, extra in (("eager", []), ("graphs", [GRAPHS])):
        finished = without_dropout(simulated, *arguments(families, tmp_path / label, "paraformer", freezing, *extra))
    assert "frozen or unfrozen" in finished.output
    assert_same_weights(simulated, tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.parametrize(
    ("name", "override", "words"),
    [
        ("paraformer", "++seed=0", "needs a CUDA GPU"),
        ("conformer", "++seed=0", "cannot capture ConformerEncoder"),
        matrix("paraformer_streaming", "++seed=0", "cannot capture SANMEncoderChunkOpt"),
        matrix("paraformer", "--deepspeed_config=zero3", "ZeRO stage 3"),
        matrix("paraformer", "++train_conf.compile=true", "train_conf.compile"),
        matrix("paraformer", "++train_conf.activation_checkpointing=true", "activation_checkpointing"),
        matrix(
            "paraformer", "++encoder_conf={positionwise_layer_type:conv1d,positionwise_conv_kernel_size:3}", "no mask"
        ),
        matrix("paraformer", "++encoder_conf.interctc_layer_idx=[1]", "interctc_layer_idx"),
        matrix("fun_asr_nano", "++audio_encoder_conf.activation_checkpoint=true", "activation_checkpoint"),
    ],
)
def test_what_cannot_have_graphs_is_refused_by_name(tmp_path, families, name, override, words):
    cli(*arguments(families, tmp_path / "out", name, GRAPHS, override)).refused("train_conf.cuda_graphs", words)
    assert not (tmp_path / "out").exists()


def train_own_model(output):
    with pytest.raises(ds_train.UserError, match="only for FunASR's SANM models"):
        toy.train(output, toy.batches(2), cuda_graphs=True)


def test_a_callers_own_model_is_refused(tmp_path):
    run(train_own_model, tmp_path).ok()
