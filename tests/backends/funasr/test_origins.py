"""Start-up knows where each tensor comes from, and none is random by accident."""

import shutil

import pytest
import torch
import yaml

from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import cli
from tests.support.runs import assert_close, recipe, weights

ONCE = ("++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=1")
CHATS = {"name": "fun_asr_nano", "train": "val_chat.jsonl", "val": "val_chat.jsonl"}
FROZEN_LLM = ("++llm_conf.freeze=true", "++audio_adaptor_conf.freeze=false")


def of_llm(state):
    return {name: tensor for name, tensor in state.items() if name.startswith("llm.")}


@pytest.fixture(scope="module")
def stages(tmp_path_factory, families):
    """A whole model, and a first stage from it whose weight files lack the LLM."""
    root = tmp_path_factory.mktemp("stages")
    first = (f"++init_param={root}/whole/model.pt", "++train_conf.effective_save_name_excludes=llm.", *FROZEN_LLM)
    _, printed = cli_all(
        recipe(families, root / "whole", *ONCE, **CHATS), recipe(families, root / "first", *ONCE, *first, **CHATS)
    )
    assert "random" not in printed
    assert not of_llm(weights(root / "first/model.pt"))
    return root


def second_stage(families, output, *overrides):
    data = f"{families}/val_chat.jsonl"
    return cli(f"++train_data_set_list={data}", f"++output_dir={output}", "++seed=7", *ONCE, *overrides)


def test_a_second_stage_finds_the_weights_that_the_first_left_out(tmp_path, families, stages):
    assert "random" not in second_stage(families, tmp_path, f"++model={stages}/first").ok().output
    assert_close(of_llm(weights(tmp_path / "model.pt")), of_llm(weights(stages / "whole/model.pt")))


@pytest.mark.matrix
def test_so_does_a_resume_from_its_weight_file(tmp_path, families, stages):
    resume = (f"++train_conf.resume={stages}/first/model.pt", "++train_conf.max_epoch=2", "++seed=7")
    cli(*recipe(families, tmp_path / "out", *FROZEN_LLM, *resume, **CHATS)).ok()
    assert_close(of_llm(weights(tmp_path / "out/model.pt")), of_llm(weights(stages / "whole/model.pt")))

    alone = shutil.copy(stages / "first/model.pt", tmp_path)
    refused = cli(*recipe(families, tmp_path / "other", *FROZEN_LLM, f"++train_conf.resume={alone}", **CHATS))
    refused.refused("was saved without llm,")


def test_without_the_shards_it_is_refused(tmp_path, families, stages):
    folder = shutil.copytree(stages / "first", tmp_path / "first", ignore=shutil.ignore_patterns("ds_state"))
    second_stage(families, tmp_path / "out", f"++model={folder}").refused("was saved without llm,", "ds-train export")


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["model.pt", "model.pt.avg1"])
def test_a_file_that_was_taken_elsewhere_still_says_what_it_lacks(tmp_path, families, stages, name):
    alone = shutil.copy(stages / "first" / name, tmp_path / "tuned.pt")
    command = recipe(families, tmp_path / "out", *ONCE, f"++init_param={alone}", **CHATS)
    plain, excluding = cli_each(command, (*command, "++excludes=llm."))
    plain.refused("tuned.pt was saved without llm,")  # although the LLM is not frozen now
    excluding.ok()


@pytest.mark.matrix
def test_so_does_a_folder_of_funasrs_trainer(tmp_path, families, stages):
    torch.save({"state_dict": weights(stages / "first/model.pt")}, tmp_path / "model.pt")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"train_conf": {"effective_save_name_excludes": ["llm."]}}))
    command = recipe(families, tmp_path / "out", *FROZEN_LLM, f"++init_param={tmp_path}/model.pt", **CHATS)
    cli(*command).refused("was saved without llm,")


def test_random_weights_that_are_frozen_are_named_by_module(tmp_path, corpus):
    def command(name, *overrides):
        return recipe(corpus, tmp_path / name, *ONCE, *overrides, name="paraformer", train="val.jsonl")

    fresh = command("fresh", "++freeze_param=[encoder,decoder.embed]")
    started, resumed = cli_all(fresh, (*fresh, "++train_conf.max_epoch=2"))
    assert "warning: encoder, decoder.embed: " in started
    assert "frozen at random" not in resumed

    state = weights(tmp_path / "fresh/model.pt")
    torch.save({name: x for name, x in state.items() if not name.startswith("encoder.")}, tmp_path / "part.pt")
    printed = (
        cli(*command("part", "++freeze_param=[encoder,predictor]", f"++init_param={tmp_path}/part.pt")).ok().output
    )
    count = sum(name.startswith("encoder.") for name in state)
    assert f"warning: encoder: {count} tensors are frozen at random values" in printed
