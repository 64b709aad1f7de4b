"""The commands take each kind of model, and stock transformers makes the same of the export."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from ds_train.metrics.alignment import join_pieces
from tests.support import processes, tiny_kinds
from tests.support.marks import matrix, skip_unless_on_the_hub
from tests.support.one_launch import cli_all
from tests.support.processes import cli, run
from tests.support.runs import follow_readme, json_lines, ledger, metrics, write_lines
from tests.support.tiny_kinds import tune

NUMERALS = str.maketrans("0123456789", "零一二三四五六七八九")
BY_HEART = ("++optim_conf.lr=0.005", "++dataset_conf.batch_size=4", "++dataset_conf.batch_sampler=BatchSampler")


def readme_of(kind, folder, source):
    if kind == "nano":
        tiny_kinds.stock_nano_features()
    follow_readme(folder, source)


def in_numerals(manifest, folder):
    rows = [row | {"target": row["target"].translate(NUMERALS)} for row in json_lines(manifest)]
    return write_lines(folder / manifest.name, rows)


@pytest.mark.parametrize(
    ("kind", "learns"),
    [
        ("wav2vec2", False),
        matrix("wavlm", False),
        matrix("w2v-bert", False),
        matrix("parakeet", True),
        matrix("mms", False),
        matrix("moonshine", True),
        matrix("qwen3-asr", True),
        matrix("nano", True),
    ],
)
def test_stock_transformers_decodes_the_export_as_it_was_scored(tmp_path, tiny, corpus, kind, learns):
    """A random CTC model writes much, and an LLM has to learn the clips by heart before it writes anything of use."""
    rows = json_lines(corpus / "val.jsonl")[:4]
    val, output, export = write_lines(tmp_path / "val.jsonl", rows), tmp_path / "out", tmp_path / "export"
    train = write_lines(tmp_path / "train.jsonl", json_lines(corpus / "train.jsonl")[:1] + rows * 150 * learns)
    options = BY_HEART if learns else (f"++lora_only={kind == 'wavlm'}",)
    options += ("++model_conf.train_batch_norm=true",) * (kind == "parakeet")  # a random model has no statistics yet
    language = "fr" if kind == "mms" else "en"
    command = tune(tiny(kind), corpus, output, *options, train=train, val=val, language=language)
    *_, printed = cli_all(
        ("check", *tune(tiny(kind), corpus, output, language=language)),
        command,
        ("export", output, export, "--checkpoint=model.pt"),
        ("evaluate", output / "model.pt", val, "--hypotheses", tmp_path / "run.jsonl", "--against", tiny(kind)),
        ("evaluate", export, val, "--json", "--hypotheses", tmp_path / "export.jsonl"),
        cwd=tmp_path,
    )
    assert json.loads(printed.splitlines()[-1])["cer"] == pytest.approx(metrics(output, "val")[-1]["cer"], abs=0.01)

    shutil.rmtree(output)
    expected = run(tiny_kinds.transcribe, kind, export, rows).value
    assert len(set(expected)) > 1
    for name in ("run.jsonl", "export.jsonl"):
        heard = {row["key"]: row["hypothesis"] for row in json_lines(tmp_path / name)}
        assert [heard[row["key"]] for row in rows] == [join_pieces([text]) for text in expected]
    shown = run(readme_of, kind, export, rows[0]["source"]).ok().output
    assert expected[0] in shown or repr(expected[0]) in shown
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in export.iterdir())


@pytest.mark.matrix
def test_a_long_recording_is_transcribed_prepared_and_scored_in_windows(tmp_path, tiny, corpus):
    rows = json_lines(corpus / "train.jsonl") * 2
    soundfile.write(tmp_path / "long.wav", np.concatenate([tiny_kinds.samples_of(row) for row in rows]), 16000)
    assert soundfile.info(tmp_path / "long.wav").duration > 40
    val = write_lines(tmp_path / "val.jsonl", [{"source": "long.wav", "target": "1 2 3"}])
    model = tiny("wav2vec2")
    transcribed, _, _ = cli_all(
        ("transcribe", model, "long.wav", "--format=json"),
        ("evaluate", model, val, "--hypotheses=heard.jsonl"),
        ("prepare", model, corpus / "val.jsonl", "prepared"),
        cwd=tmp_path,
    )
    (scored,) = json_lines(tmp_path / "heard.jsonl")
    assert json.loads(transcribed.splitlines()[-1])["text"] == scored["hypothesis"] != ""
    assert sum(len(json_lines(tmp_path / f"prepared/{name}.jsonl")) for name in ("clean", "rejected")) == 11


@pytest.mark.matrix
def test_a_new_vocabulary_lasts_through_more_data_a_deleted_base_and_a_blend(tmp_path, tiny, corpus):
    train, val = (in_numerals(corpus / name, tmp_path) for name in ("train.jsonl", "val.jsonl"))
    base = shutil.copytree(tiny("wav2vec2"), tmp_path / "base")
    sets = f"++valid_data_set_list={{target:{val},general:{corpus / 'val.jsonl'}}}"
    cli(*tune(base, tmp_path, tmp_path / "blended", sets, "++train_conf.max_forgetting=1000"), ranks=2).ok()
    assert ledger(tmp_path / "blended")["blend"]

    output = tmp_path / "out"
    cli(*tune(base, tmp_path, output, "++train_conf.log_interval=1")).ok()
    assert [row["lr"] > 0 for row in metrics(output, "train")[:5]] == [False, False, False, True, True]
    vocabulary = (output / "vocab.json").read_text()
    write_lines(train, [row | {"target": row["target"] + "九"} for row in json_lines(train)])
    cli(*tune(base, tmp_path, tmp_path / "copy", "++train_conf.max_epoch=2", f"++train_conf.resume={output}")).ok()
    assert (tmp_path / "copy/vocab.json").read_text() == vocabulary
    shutil.rmtree(base)
    printed = cli(*tune(base, tmp_path, output, "++train_conf.max_epoch=2")).ok().output
    assert "lost in the vocabulary; commonest: '九' (40)" in printed
    assert (output / "vocab.json").read_text() == vocabulary


@pytest.mark.matrix
@pytest.mark.learns
def test_the_released_wav2vec2_learns_digits_in_chinese_numerals(tmp_path, digits, monkeypatch):
    import jiwer

    name = "facebook/wav2vec2-base-960h"
    skip_unless_on_the_hub(name)
    _, val = (in_numerals(digits / each, tmp_path) for each in ("train.jsonl", "val.jsonl"))
    monkeypatch.setattr(processes, "TIMEOUT", 1200)  # its 150 steps take about six minutes on one core
    cli(*tune(name, tmp_path, tmp_path / "out")).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    rows = json_lines(val)
    heard = run(tiny_kinds.transcribe, "wav2vec2", tmp_path / "export", rows).value
    assert jiwer.cer([row["target"] for row in rows], heard) < 0.3
