"""FunASR's recipes on a CUDA device, against the same command on the CPU.

The simulated device draws from the host's generator, so it must give the CPU's weights. A GPU draws other dropout
masks, so there only the loss is compared, loosely. The comparison of two runs on one device holds on both.
"""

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


def short(families, output, name, *overrides):
    """One epoch over the validation set, which is the smaller."""
    return family_recipe(families, output, name, *ONCE, "++train_data_set_list=${valid_data_set_list}", *overrides)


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
def test_each_family_trains_and_decodes_as_on_the_cpu(tmp_path, device, families, name):
    transcribes = "kws" not in name
    options = (f"++train_conf.decode={transcribes}", "++train_conf.decode_max_utterances=2")
    run(with_steady_cif, *short(families, tmp_path / "cpu", name, *options)).ok()
    cli_on(device, *short(families, tmp_path / "device", name, *options), ranks=1).ok()
    assert_like_the_cpu(device, tmp_path / "device", tmp_path / "cpu")
    assert ("cer" in metrics(tmp_path / "device", "val")[0]) == transcribes


PRECISIONS = {
    "bf16 autocast": (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    "bf16 weights": (3, {"bf16": {"enabled": True}}),
    "fp16 autocast": (0, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
    "fp16 weights": (1, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
}


def loss_in(precision, device, folder, families, name, *overrides):
    if "bf16" in precision:
        device.require_bf16()
    stage, sections = PRECISIONS[precision]
    config = toy.zero_json(folder, stage, **sections)
    arguments = short(families, folder / "half", name, *overrides, "--deepspeed_config", config)
    finished = cli_on(device, *arguments, ranks=1).ok()
    assert "cannot run on bf16 weights" not in finished.output
    return training_loss(folder / "half")


@pytest.fixture(scope="module")
def fp32_loss(tmp_path_factory, families):
    """Gives a family's training loss on the CPU."""
    losses = {}

    def loss_of(name):
        if name not in losses:
            output = tmp_path_factory.mktemp(name)
            run(with_steady_cif, *short(families, output, name)).ok()
            losses[name] = training_loss(output)
        return losses[name]

    return loss_of


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_half_precision_gives_about_the_loss_of_fp32(tmp_path, device, families, fp32_loss, name, precision):
    assert loss_in(precision, device, tmp_path, families, name) == pytest.approx(fp32_loss(name), rel=0.2)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("llm_dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["fun_asr_nano", "fun_asr_nano_lora"])
def test_nano_trains_whatever_the_type_of_its_llm(tmp_path, device, families, fp32_loss, name, llm_dtype, precision):
    loss = loss_in(precision, device, tmp_path, families, name, f"++llm_conf.llm_dtype={llm_dtype}")
    assert loss == pytest.approx(fp32_loss(name), rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        ("--deepspeed_config=zero3_offload", "++train_conf.decode=true", "++train_conf.decode_max_utterances=3"),
        ("--deepspeed_config=zero2", "++dataset_conf.num_workers=2", "++train_conf.activation_checkpointing=true"),
        ("++optim=adagrad", "~optim_conf.momentum", "++optim_conf={lr:0.01,initial_accumulator_value:0.1}"),
    ],
    ids=["offload and decoding", "workers and recomputing", "adagrad"],
)
def test_settings_on_all_ranks_give_what_they_do_on_the_cpu(tmp_path, device, families, options):
    run(with_steady_cif, *short(families, tmp_path / "cpu", "conformer", *options), ranks=device.ranks).ok()
    cli_on(device, *short(families, tmp_path / "device", "conformer", *options)).ok()
    assert_like_the_cpu(device, tmp_path / "device", tmp_path / "cpu")


def test_fast_chooses_bf16(tmp_path, device, families, fp32_loss):
    device.require_bf16()
    finished = cli_on(device, *short(families, tmp_path, "conformer", "++train_conf.fast=true"), ranks=1).ok()
    assert "fast: bf16 autocast" in finished.output
    assert training_loss(tmp_path) == pytest.approx(fp32_loss("conformer"), rel=0.2)


def test_a_signal_saves_and_the_same_command_ends_as_an_uninterrupted_run(tmp_path, device, families):
    def train(label, *overrides):
        options = (*ONCE, "--deepspeed_config=zero2", "++dataset_conf.batch_size=500", *overrides)
        return cli_on(device, *family_recipe(families, tmp_path / label, "transformer", *options))

    train("whole").ok()
    stopped = train("stopped", hook("SignalAt", step=2, rank=device.ranks - 1))
    assert set(stopped.statuses) == {143}, stopped.output
    assert "resuming from" in train("stopped").ok().output
    assert_close(tmp_path / "stopped/model.pt", tmp_path / "whole/model.pt", device.tolerance)


def test_a_run_is_exported_for_a_machine_without_the_device_and_evaluated_on_both(tmp_path, device, families):
    cli_on(device, *short(families, tmp_path / "out", "conformer", "--deepspeed_config=zero3")).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    exported = torch.load(tmp_path / "export/model.pt", weights_only=True)["state_dict"]
    assert_close(exported, tmp_path / "out/model.pt")

    evaluate = ("evaluate", tmp_path / "export", families / "val.jsonl", "--json", "--hypotheses")
    cli(*evaluate, tmp_path / "cpu.jsonl").ok()
    printed = cli_on(device, *evaluate, tmp_path / "device.jsonl").ok().outputs[0]
    assert json.loads(printed.splitlines()[-1])["utterances"] == 11
    if device.is_simulated:  # on a GPU, rounding may choose other tokens of a model that has learnt so little
        assert json_lines(tmp_path / "device.jsonl") == json_lines(tmp_path / "cpu.jsonl")
