"""How often a step makes the host wait for the device."""

import json

import pytest
import torch

from ds_train.model.host_copies import on_host, upload
from tests.cuda.on_device import run_on
from tests.support.marks import matrix
from tests.support.processes import ROOT, command_line
from tests.support.runs import OWN_LAYERS, PLAIN_SGD, assert_close

RELEASED = ("--config-path", ROOT / "benchmarks/recipes", "++width=16", "++inner=16")
TOKENIZERS = {
    "paraformer_large": "++tokenizer_conf.token_list={}/tokens.txt",
    "sensevoice_small": "++tokenizer_conf.bpemodel={}/sensevoice.model",
}
COUNT = ("++train_conf.hooks=[{_target_:tests.support.simulated_cuda.hooks.Count,step:2}]", "++train_conf.max_steps=2")


@pytest.fixture(scope="module")
def released(families, few):
    """Give the arguments that train a narrow model of a released shape on 11 utterances."""

    def arguments(name, output, batch_size, *overrides):
        sets = (f"++train_data_set_list={families / 'val.jsonl'}", f"++valid_data_set_list={few / 'val.jsonl'}")
        batches = f"++dataset_conf={{batch_type:token,batch_size:{batch_size}}}"
        tokenizer = TOKENIZERS[name].format(families)
        return (*RELEASED, "--config-name", name, *sets, batches, tokenizer, f"++output_dir={output}", *overrides)

    return arguments


@pytest.mark.parametrize("name", ["paraformer_large", matrix("sensevoice_small")])
def test_a_step_has_at_most_8_syncs_whatever_the_batch_size(tmp_path, simulated, released, name):
    def count(batch_size):
        shallow = "++encoder_conf.num_blocks=2"
        arguments = released(name, tmp_path / str(batch_size), batch_size, *COUNT, shallow)
        run_on(simulated, command_line, *arguments, ranks=1).ok()
        return json.loads((tmp_path / f"{batch_size}/device0.json").read_text())

    small, large = count(300), count(900)
    assert small["sync"] == large["sync"] <= 8
    assert small["launch"] == large["launch"]


@pytest.mark.matrix
@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_fast_step_of_a_released_shape_has_at_most_6000_launches(tmp_path, simulated, released, name):
    fast = "++train_conf={fast:true,use_bf16:false}"
    run_on(simulated, command_line, *released(name, tmp_path, 900, *COUNT, fast), ranks=1).ok()
    figures = json.loads((tmp_path / "device0.json").read_text())
    assert figures["launch"] <= 6000
    assert figures["sync"] <= 8


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "most"), [("paraformer_large", 1200), ("sensevoice_small", 600)])
def test_graphs_leave_few_launches_in_a_step_of_a_released_shape(tmp_path, simulated, released, name, most):
    graphs = "++train_conf={cuda_graphs:true,use_bf16:true}"
    run_on(simulated, command_line, *released(name, tmp_path, 900, *COUNT, graphs), ranks=1).ok()
    figures = json.loads((tmp_path / "device0.json").read_text())
    assert figures["launch"] <= most
    assert figures["sync"] <= 8


def without_replacements(*arguments):
    from ds_train.backends.funasr.replacements import guard

    guard.TESTED_SOURCES.clear()
    command_line(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("name", TOKENIZERS)
def test_lengths_kept_on_the_host_give_the_weights_of_funasrs_own_reads(tmp_path, simulated, released, name):
    for label, command in (("ours", command_line), ("stock", without_replacements)):
        options = (*PLAIN_SGD, "++scheduler_conf.warmup_steps=2", "++encoder_conf.num_blocks=2", OWN_LAYERS)
        run_on(simulated, command, *released(name, tmp_path / label, 600, *options), ranks=1).ok()
    assert_close(tmp_path / "ours/model.pt", tmp_path / "stock/model.pt")


def host_copies_after_writes():
    source = torch.tensor([[3, 9], [5, 9]])
    lengths = upload(source, torch.device("cuda"))
    source.zero_()  # a caller's loader may use its buffer again
    column = lengths[:, 0]
    seen = [on_host(column).tolist()]
    column += 1
    seen += [on_host(column).tolist(), on_host(lengths[1]).tolist(), on_host(lengths.t() * 2).tolist()]
    with torch.inference_mode():
        decoded = upload(torch.tensor([1]), lengths.device)
        on_host(decoded)
        seen.append(on_host(decoded.add_(1)).tolist())
    return seen


def test_a_host_copy_is_never_stale(device):
    assert run_on(device, host_copies_after_writes, ranks=1).value == [[3, 5], [4, 6], [6, 9], [[8, 12], [18, 18]], [2]]
