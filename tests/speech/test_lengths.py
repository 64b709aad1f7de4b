"""A batch's budget holds, whatever a manifest says of its lengths."""

import http.server
import threading
from functools import partial

import numpy as np
import pytest
import soundfile

from ds_train.speech.checks.survey import WrongLength, check_sample, require_planned_length
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from tests.support import corpora
from tests.support.processes import cli
from tests.support.runs import assert_close, json_lines, recipe, write_lines

ONCE = "++train_conf.max_epoch=1"
REMEASURE = "++dataset_conf.remeasure=true"


@pytest.fixture
def rows(corpus):
    return json_lines(corpus / "train.jsonl")[:30]


def test_understated_lengths_fail_the_check_and_are_kept_out_of_batches_until_remeasured(tmp_path, corpus, rows):
    wrong = [row | {"source_len": 10} if number % 6 == 0 else row for number, row in enumerate(rows)]
    train = partial(recipe, corpus, name="paraformer", train=write_lines(tmp_path / "wrong.jsonl", wrong))
    cli("check", *train(tmp_path / "out")).refused("5 utterances", "line 1: source_len is 10", "dataset_conf.remeasure")

    assert "5 of 30 sampled lengths" in cli(*train(tmp_path / "out", ONCE)).ok().output
    assert sorted(row["line"] for row in json_lines(tmp_path / "out/bad_data.jsonl")) == [1, 7, 13, 19, 25]

    cli(*train(tmp_path / "measured", ONCE, REMEASURE)).ok()
    cli(*train(tmp_path / "right", ONCE, train=write_lines(tmp_path / "right.jsonl", rows))).ok()
    assert_close(tmp_path / "measured/model.pt", tmp_path / "right/model.pt")


def test_audio_that_is_replaced_after_indexing_is_measured_again(tmp_path, corpus, rows):
    path = corpora.audio_folder(tmp_path, rows)
    as_funasr_reads = ReadOptions(joins_aishell_words=True)
    ManifestIndex(path, as_funasr_reads)
    for file in sorted(tmp_path.glob("data/*.wav"))[10:15]:
        soundfile.write(file, np.full(16000 * 7, 0.1), 16000)
    assert (
        "has changed since it was measured" in cli("check", *recipe(corpus, tmp_path / "out", train=path)).ok().output
    )
    assert ManifestIndex(path, as_funasr_reads).source_len[10:15].tolist() == [700] * 5


def test_a_longer_file_that_the_sample_misses_is_refused_when_read_and_measured_at_the_next_start(tmp_path, rows):
    lines = [{"source": rows[0]["source"], "target": "1"}] * 500
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 16000)
    path = write_lines(tmp_path / "m.jsonl", [lines[0], {"source": "a.wav", "target": "1"}, *lines])
    ManifestIndex(path)
    soundfile.write(tmp_path / "a.wav", np.zeros(24000), 16000)
    with pytest.raises(WrongLength, match=r"grown to 1\.50 s"):
        require_planned_length(ManifestIndex(path), 1, 1.5)
    assert ManifestIndex(path).source_len[1] == 150


def test_made_up_lengths_of_urls_are_noticed_and_can_be_measured(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000 * 4), 16000)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        line = {"source": f"http://127.0.0.1:{server.server_port}/a.wav", "source_len": 90, "target": "1"}
        path = write_lines(tmp_path / "m.jsonl", [line] * 3)
        try:
            with pytest.raises(UserError, match=r"(?s)source_len is 90 for 4\.00 s.*dataset_conf\.remeasure"):
                check_sample(ManifestIndex(path), 0.05)
            assert ManifestIndex(path, ReadOptions(remeasure=True)).source_len.tolist() == [400] * 3
        finally:
            server.shutdown()
