"""What a real start and `ds-train check` say of a corpus."""

import numpy as np
import pytest
import soundfile

from tests.support.processes import run
from tests.support.runs import RECIPES, json_lines, recipe, write_lines


def test_check_and_training_account_for_every_file_and_row_of_a_kaldi_folder(warm, tmp_path, corpus):
    rows = json_lines(corpus / "train.jsonl")[:6]
    folder = tmp_path / "kaldi"
    folder.mkdir()
    (folder / "wav.scp").write_text("".join(f"{row['key']} {row['source']}\n" for row in rows[:4]))
    (folder / "text").write_text("".join(f"{row['key']} {row['target']}\n" for row in rows))
    (folder / "utt2lang").touch()
    arguments = recipe(corpus, tmp_path / "out", "++train_conf.max_epoch=1", train=folder)
    arguments += ("++dataset_conf.columns.channel=null",)

    checked = warm.cli("check", *arguments).ok().output
    facts = (f"files not used: {folder}/utt2lang", "rows dropped: 2", "columns used: key, source")
    assert [fact for fact in facts if fact not in checked] == []
    trained = warm.cli(*arguments).ok().output
    assert f"from wav.scp, text in {folder}" in trained
    assert "2 rows left out, because the text has no line in wav.scp" in trained
    assert [row["key"] for row in json_lines(tmp_path / "out/bad_data.jsonl")] == [row["key"] for row in rows[4:]]


def test_a_misspelt_column_stops_the_run(warm, tmp_path, corpus):
    warm.cli(*recipe(corpus, tmp_path / "out", "++dataset_conf.columns.target=clean")).refused("no set has a column")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_training_on_silence_is_refused_before_anything_is_written(warm, tmp_path, corpus, ranks):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 16000)
    path = write_lines(tmp_path / "a.jsonl", [{"source": "a.wav", "target": "12"}] * 4)
    warm.cli(*recipe(corpus, tmp_path / "out", train=path), ranks=ranks).refused(
        "4 of 4 utterances are digital silence"
    )
    assert not (tmp_path / "out").exists()


def test_whisper_refuses_empty_targets_and_remembers_an_opt_out(warm, tmp_path, corpus, whisper):
    rows = [row | {"start_time": 60, "end_time": 62} for row in json_lines(corpus / "val.jsonl")[:2]]
    path = write_lines(tmp_path / "a.jsonl", [row | {"target": ""} for row in rows])
    settings = [f"++model={whisper}", "++language=en", f"++train_data_set_list={path}", f"++output_dir={tmp_path}/out"]
    settings += ["++dataset_conf.columns.start=null", "++dataset_conf.num_workers=0", "++train_conf.max_epoch=1"]
    warm.cli(*settings).refused("2 of 2 utterances have an empty target")
    write_lines(path, rows)
    warm.cli(*settings).ok()
    warm.cli("evaluate", tmp_path / "out", path, "--hypotheses", tmp_path / "h.jsonl").ok()
    assert [row["key"] for row in json_lines(tmp_path / "h.jsonl")] == [row["key"] for row in rows]


def first_text_and_clip(name, path):
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe

    values = load_recipe(str(RECIPES), name, [])
    dataset = FunasrModel(values).open_dataset(path, parse_settings(values), training=True)
    dataset.load(0)
    return dataset.text(0), dataset.clip(0)


def test_funasr_recipes_keep_the_aishell_rule(tmp_path, corpus):
    soundfile.write(tmp_path / "aishell.wav", np.zeros(16000), 16000)
    path = write_lines(tmp_path / "a.jsonl", [{"source": "aishell.wav", "target": "1 2"}])
    assert run(first_text_and_clip, "paraformer_aishell", path).value[0] == "12"


@pytest.mark.matrix
def test_a_chat_model_gets_the_span_and_the_channel_of_a_chat(tmp_path, families):
    soundfile.write(tmp_path / "a.wav", np.zeros((48000, 2)), 16000)
    contents = {"system": "Listen.", "user": "<|startofspeech|>!a.wav<|endofspeech|>", "assistant": "12"}
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages, "start_ms": 500, "end_ms": 2000, "channel": "B"}])
    _, clip = run(first_text_and_clip, "fun_asr_nano", path).value
    assert (clip.path, clip.start, clip.end, clip.channel) == (str(tmp_path / "a.wav"), 0.5, 2, 1)
