"""FunASR's recipes on a CUDA device, against the same command on the CPU.

The simulated device draws from the host's generator, so it must give the CPU's weights. A GPU draws other dropout
masks, so there only the loss is compared, loosely. The comparison of two runs on one device holds on both.
"""

import functools
import json

import pytest
import torch

from tests.backends.funasr.test_families import FAMILIES, family_recipe, with_steady_cif
from tests.cuda.on_device import cli_on
from tests.support import toy
from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, assert_close, hook, json_lines, metrics, weights

pytestmark = pytest.mark.matrix

ONCE = (*PLAIN_SGD, "++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0")


def short(few, output, name, *overrides):
    """Return the arguments for one epoch of two batches."""
    return family_recipe(few, output, name, *ONCE, "++dataset_conf={batch_type:example,batch_size:2}", *overrides)


def decoding(name):
    return f"++train_conf.decode={'kws' not in name}"


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, few):
    """Give the output folder of a family's fp32 run on the CPU. Each family is trained once, on first use."""

    @functools.cache
    def output_of(name):
        output = tmp_path_factory.mktemp(name)
        run(with_steady_cif, *short(few, output, name, decoding(name))).ok()
        return output

    return output_of


def training_loss(output):
    assert "skipped" not in (output / "train.log").read_text()
    assert all(tensor.isfinite().all() for tensor in weights(output / "model.pt").values())
    return metrics(output, "train")[-1]["loss_avg_slice"]


def assert_like_the_cpu(device, on_device, on_cpu):
    assert training_loss(on_device) == pytest.approx(training_loss(on_cpu), rel=0.2)
    if device.is_simulated:
        assert_close(on_device / "model.pt", on_cpu / "model.pt", 1e-5)
        [actual] = metrics(on_device, "val")
        [expected] = metrics(on_cpu, "val")
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert actual.get("cer") == expected.get("cer")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_and_decodes_as_on_the_cpu(tmp_path, device, few, on_cpu, name):
    cli_on(device, *short(few, tmp_path, name, decoding(name)), ranks=1).ok()
    assert_like_the_cpu(device, tmp_path, on_cpu(name))
    assert metrics(tmp_path, "train")[-1]["step"] == 2
    assert ("cer" in metrics(tmp_path, "val")[0]) == ("kws" not in name)


PRECISIONS = {
    "bf16 autocast": (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    "bf16 weights": (3, {"bf16": {"enabled": True}}),
    "fp16 autocast": (0, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
    "fp16 weights": (1, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
}


def loss_in(precision, device, folder, few, name, *overrides):
    if "bf16" in precision:
        device.require_bf16()
    stage, sections = PRECISIONS[precision]
    config = toy.zero_json(folder, stage, **sections)
    arguments = short(few, folder / "half", name, *overrides, "--deepspeed_config", config)
    finished = cli_on(device, *arguments, ranks=1).ok()
    assert "cannot run on bf16 weights" not in finished.output
    return training_loss(folder / "half")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_half_precision_gives_about_the_loss_of_fp32(tmp_path, device, few, on_cpu, name, precision):
    assert loss_in(precision, device, tmp_path, few, name) == pytest.approx(training_loss(on_cpu(name)), rel=0.2)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("llm_dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["fun_asr_nano", "fun_asr_nano_lora"])
def test_nano_trains_whatever_the_type_of_its_llm(tmp_path, device, few, on_cpu, name, llm_dtype, precision):
    loss = loss_in(precision, device, tmp_path, few, name, f"++llm_conf.llm_dtype={llm_dtype}")
    assert loss == pytest.approx(training_loss(on_cpu(name)), rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        ("--deepspeed_config=zero3_offload", "++train_conf.decode=true"),
        ("--deepspeed_config=zero2", "++dataset_conf.num_workers=2", "++train_conf.activation_checkpointing=true"),
        ("++optim=adagrad", "~optim_conf.momentum", "++optim_conf={lr:0.01,initial_accumulator_value:0.1}"),
    ],
    ids=["offload and decoding", "workers and recomputing", "adagrad"],
)
def test_settings_on_all_ranks_give_what_they_do_on_the_cpu(tmp_path, device, few, options):
    run(with_steady_cif, *short(few, tmp_path / "cpu", "conformer", *options), ranks=device.ranks).ok()
    cli_on(device, *short(few, tmp_path / "device", "conformer", *options)).ok()
    assert_like_the_cpu(device, tmp_path / "device", tmp_path / "cpu")


@pytest.mark.parametrize("graphs", [False, True])
def test_fast_chooses_no_bf16_for_small_batches(tmp_path, simulated, few, graphs):
    arguments = family_recipe(few, tmp_path, "paraformer", f"++train_conf={{fast:true,cuda_graphs:{graphs}}}")
    assert "fast: no bf16, because with batches" in cli_on(simulated, "check", *arguments, ranks=1).ok().output


def test_fast_chooses_bf16(tmp_path, device, few, on_cpu):
    device.require_bf16()
    finished = cli_on(device, *short(few, tmp_path, "conformer", "++train_conf.fast=true"), ranks=1).ok()
    assert "fast: bf16 autocast" in finished.output
    assert training_loss(tmp_path) == pytest.approx(training_loss(on_cpu("conformer")), rel=0.2)


def test_a_signal_saves_and_the_same_command_ends_as_an_uninterrupted_run(tmp_path, device, families):
    def train(label, *overrides):
        options = (*ONCE, "--deepspeed_config=zero2", "++train_data_set_list=${valid_data_set_list}")
        batches = "++dataset_conf={batch_type:example,batch_size:2}"  # three steps on two ranks
        return cli_on(device, *family_recipe(families, tmp_path / label, "transformer", *options, batches, *overrides))

    train("whole").ok()
    stopped = train("stopped", hook("SignalAt", step=2, rank=device.ranks - 1))
    assert set(stopped.statuses) == {143}, stopped.output
    assert "resuming from" in train("stopped").ok().output
    assert_close(tmp_path / "stopped/model.pt", tmp_path / "whole/model.pt", device.tolerance)


def test_a_run_is_exported_for_a_machine_without_the_device_and_evaluated_on_both(tmp_path, device, few):
    cli_on(device, *short(few, tmp_path / "out", "conformer", "--deepspeed_config=zero3")).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    exported = torch.load(tmp_path / "export/model.pt", weights_only=True)["state_dict"]
    assert_close(exported, tmp_path / "out/model.pt")

    evaluate = ("evaluate", tmp_path / "export", few / "train.jsonl", "--json", "--batch-size=2", "--hypotheses")
    cli(*evaluate, tmp_path / "cpu.jsonl").ok()
    printed = cli_on(device, *evaluate, tmp_path / "device.jsonl").ok().outputs[0]
    assert json.loads(printed.splitlines()[-1])["utterances"] == 4
    if device.is_simulated:  # on a GPU, rounding may choose other tokens of a model that has learnt so little
        assert json_lines(tmp_path / "device.jsonl") == json_lines(tmp_path / "cpu.jsonl")
