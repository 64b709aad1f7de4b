"""Our forward of Fun-ASR-Nano, beside FunASR's own."""

import json

import pytest
import torch

from ds_train.utils.patching import Patches
from tests.backends.funasr.test_families import family_recipe
from tests.backends.funasr.test_replacements import job_for, outcomes
from tests.cuda.on_device import cli_on
from tests.support.marks import matrix
from tests.support.processes import command_line, run
from tests.support.runs import PLAIN_SGD, assert_close, json_lines, write_lines

ALL_TRAINED = ("++audio_encoder_conf.freeze=false", "++audio_adaptor_conf.freeze=false")


def with_chunks_of(labels):
    from ds_train.backends.funasr.replacements import nano

    nano._LABELS_IN_A_CHUNK = labels


def stock_and_ours(corpus, name, *overrides):
    with_chunks_of(16)
    job = job_for(corpus, name, f"++llm_conf.init_param_path={corpus}/sharp_llm", *overrides)
    for parameter_name, parameter in job.model.named_parameters():
        if "lora_B" in parameter_name:  # at zero, lora_A would get no gradient
            torch.nn.init.normal_(parameter, std=0.1)
    rows = []
    job.model.llm.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][..., 0].numel()))
    with Patches() as patches:
        patches.replace(job.model, "audio_encoder_activation_checkpoint", False)  # FunASR's fails in backward
        stock = outcomes(job, [])
    stock_rows = sum(rows)
    ours = outcomes(job, [*job.fast_passes, *job.passes])
    return stock, ours, (sum(rows) - stock_rows) / stock_rows


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("fun_asr_nano", ALL_TRAINED),
        ("fun_asr_nano_lora", ()),
        matrix("fun_asr_nano", ("++model_conf.length_normalized_loss=false",)),
        matrix("fun_asr_nano", (*ALL_TRAINED, "++audio_encoder_conf.activation_checkpoint=true")),
        matrix("fun_asr_nano", ("++audio_adaptor_conf.downsample_rate=12",)),  # fewer frames than placeholders
    ],
)
def test_the_loss_stats_and_gradients_are_funasrs(families, name, overrides):
    stock, ours, share_of_logits = run(stock_and_ours, families, name, *overrides).value
    assert len(stock) > 1
    assert all(gradient.any() for key, gradient in stock[0][3].items() if "lora_" in key or "layers" in key)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    assert share_of_logits < 0.25


def test_chats_of_several_turns_give_funasrs_loss_and_gradients(tmp_path, families):
    chats = json_lines(families / "train_chat.jsonl")
    for chat, other in zip(chats[::2], chats[1::2], strict=True):
        chat["messages"] += other["messages"][1:]
    manifest = f"++train_data_set_list={write_lines(tmp_path / 'turns.jsonl', chats)}"
    stock, ours, _ = run(stock_and_ours, families, "fun_asr_nano", manifest, *ALL_TRAINED).value
    assert stock[0][1]["dialog_turns_max"] == 2
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)


def in_small_chunks(*arguments):
    with_chunks_of(4)
    command_line(*arguments)


@pytest.mark.matrix
def test_ranks_with_different_numbers_of_chunks_stay_in_step_at_stage_3(tmp_path, families):
    def train(label, *overrides, **options):
        settings = (*PLAIN_SGD, "++train_conf={max_epoch:1,avg_nbest_model:0}", *overrides)
        run(in_small_chunks, *family_recipe(families, tmp_path / label, "fun_asr_nano", *settings), **options).ok()

    train("stock", "++train_conf={fast:false,accum_grad:2}")
    train("ours", "--deepspeed_config=zero3", ranks=2)
    assert_close(tmp_path / "ours/model.pt", tmp_path / "stock/model.pt", 1e-5)


@pytest.mark.matrix
def test_a_step_reads_the_device_equally_often_at_any_batch_size(tmp_path, simulated, families):
    def syncs(size):
        hook = "++train_conf.hooks=[{_target_:tests.support.simulated_cuda.hooks.Count,step:2}]"
        options = (hook, "++train_conf.max_steps=2", f"++dataset_conf={{batch_type:example,batch_size:{size}}}")
        cli_on(simulated, *family_recipe(families, tmp_path / str(size), "fun_asr_nano", *options), ranks=1).ok()
        return json.loads((tmp_path / f"{size}/device0.json").read_text())["sync"]

    assert syncs(2) == syncs(9) <= 8
