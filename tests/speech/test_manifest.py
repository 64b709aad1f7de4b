"""Manifests as people really save them."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ds_train.data.dataset import Location
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus import index_file
from ds_train.speech.corpus.formats.json_lines import JsonSource
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "录音 1").mkdir()
    made = []
    for number, target in enumerate(["12", "你好", "a b c"]):
        path = tmp_path / "录音 1" / f"u{number}.wav"
        soundfile.write(path, np.zeros(16000 + 8000 * number + 77), 16000)
        made.append(
            {
                "key": f"u{number}",
                "source": str(path),
                "source_len": 100 + 50 * number,
                "target": target,
                "target_len": [2, 2, 3][number],
            }
        )
    return made


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def without(rows, *keys):
    return [{key: value for key, value in row.items() if key not in keys} for row in rows]


def relative(rows, separator="/"):
    return [row | {"source": separator.join(Path(row["source"]).parts[-2:])} for row in rows]


def read(path):
    index = ManifestIndex(path)
    lengths = zip(index.source_len.tolist(), index.target_len.tolist(), strict=True)
    return [
        {
            "key": index[row].key,
            "source": index.clip(row).path,
            "source_len": frames,
            "target": index[row].text,
            "target_len": tokens,
        }
        for row, (frames, tokens) in enumerate(lengths)
    ]


SPELLINGS = {
    "clean": lambda rows: as_lines(rows).encode(),
    "BOM": lambda rows: as_lines(rows).encode("utf-8-sig"),
    "files with BOMs joined": lambda rows: b"".join(as_lines([row]).encode("utf-8-sig") for row in rows),
    "CRLF": lambda rows: as_lines(rows, "\r\n").encode(),
    "CR": lambda rows: as_lines(rows, "\r").encode(),
    "blank lines": lambda rows: ("\n" + as_lines(rows, "\n \t\n")).encode(),
    "no last newline": lambda rows: as_lines(rows).strip().encode(),
    "UTF-16": lambda rows: as_lines(rows, "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda rows: as_lines(rows).encode("utf-16-be"),
    "array": lambda rows: json.dumps(rows, indent=2).encode(),
    "array in UTF-16": lambda rows: json.dumps(rows).encode("utf-16"),
    "extra keys": lambda rows: as_lines(row | {"text": "other", "meta": {"a": [1]}} for row in rows).encode(),
    "numbers as strings": lambda rows: as_lines(
        {key: str(value) for key, value in row.items()} for row in rows
    ).encode(),
    "numbers as floats": lambda rows: as_lines(row | {"source_len": row["source_len"] * 1.0} for row in rows).encode(),
    "integer target": lambda rows: as_lines([rows[0] | {"target": 12}, *rows[1:]]).encode(),
    "no-break spaces": lambda rows: as_lines(rows).replace("a b c", "a\xa0b c").encode(),
    "relative paths": lambda rows: as_lines(relative(rows)).encode(),
    "Windows paths": lambda rows: as_lines(relative(rows, "\\")).encode(),
    "no lengths or keys": lambda rows: as_lines(without(rows, "source_len", "target_len", "key")).encode(),
}


@pytest.mark.parametrize("name", ["m.jsonl", "m.JSONL", "m.txt"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(tmp_path, rows, spelling, name):
    (tmp_path / name).write_bytes(SPELLINGS[spelling](rows))
    assert read(tmp_path / name) == rows


def test_a_list_of_manifests_and_a_kaldi_folder(tmp_path, rows):
    (tmp_path / "a.jsonl").write_text(as_lines(rows[:1]), encoding="utf-8")
    (tmp_path / "wav.scp").write_text(
        "".join(f"{row['key']}\t{row['source']}\r\n" for row in rows[1:]), encoding="utf-8-sig"
    )
    (tmp_path / "text").write_text("".join(f"{row['key']} {row['target']}\n" for row in rows), encoding="utf-8")
    (tmp_path / "all.list").write_text(f"a.jsonl\n\n{tmp_path}\n")
    assert read(tmp_path / "all.list") == rows
    assert ManifestIndex(tmp_path / "all.list").location(2) == Location("u2", str(tmp_path / "wav.scp"), 2)
    (tmp_path / "segments").write_text("u0 u2 0.25 0.54\nu1 u2 1.5 -1\n")
    index = ManifestIndex(tmp_path)
    assert [(index.clip(row).start, index.clip(row).end, index.source_len[row]) for row in (0, 1)] == [
        (0.25, 0.54, 29),
        (1.5, None, 50),
    ]


def test_a_piped_entry_is_refused_by_name_and_not_run(tmp_path):
    (tmp_path / "wav.scp").write_text(f"u7 touch {tmp_path}/ran |\n")
    (tmp_path / "text").write_text("u7 1\n")
    with pytest.raises(UserError, match=r"wav.scp, line 1: u7 is a piped command"):
        ManifestIndex(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"source": "a.wav", "target": "1"', "not valid JSON"),
        (b'{"source": "a.wav", "Target": "1"}', '"target" is missing; found "Target"'),
        (b'{"source": "a.wav", "target": null}', "target must be text"),
        (b'{"source": "a.wav", "target": "1", "source_len": "1,234"}', "source_len must be a number"),
        (b'{"source": "a.wav", "target": "1", "source_len": NaN}', "source_len must be a number"),
        (b'{"source": "a.wav", "target": "1", "start": 2, "end": 1}', "must be later than start"),
        (b'{"source": "sox a.wav -t wav - |", "target": "1"}', "commands are never run"),
        (b"17", "expected an object"),
        ('{"source": "a.wav", "target": "你好"}'.encode("gbk"), "encoding is not UTF-8 .GBK"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"target": "' + b"x" * 2_000_000, "longer than the limit of 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_named_by_file_and_line(tmp_path, rows, line, message):
    (tmp_path / "m.jsonl").write_bytes(as_lines(rows).encode() + b"\n" + line + b"\n")
    with pytest.raises(UserError, match=rf"m.jsonl, line 5: .*{message}"):
        ManifestIndex(tmp_path / "m.jsonl")


@pytest.mark.parametrize("depth", [*range(850, 1001, 10), 100_000])
@pytest.mark.parametrize("template", ["{}", "[{}]"], ids=["line", "array"])
def test_nesting_near_and_past_the_parsers_limit_is_refused_and_never_crashes(tmp_path, depth, template):
    row = '{"source": "a.wav", "target": ' + "[" * depth + "]" * depth + "}"
    (tmp_path / "m.jsonl").write_text(template.format(row))
    with pytest.raises(UserError, match=r"m.jsonl.*(nested too deeply|target must be text)"):
        ManifestIndex(tmp_path / "m.jsonl")


def test_an_arrays_elements_keep_their_line_numbers(tmp_path, rows):
    (tmp_path / "m.json").write_text(json.dumps(rows, indent=1))
    assert [line for line, _ in JsonSource().read(tmp_path / "m.json")] == [2, 9, 16]


@pytest.mark.parametrize(("unit", "factor"), [("seconds", 0.01), ("milliseconds", 10), ("samples", 160)])
def test_lengths_in_another_unit_are_caught(tmp_path, rows, unit, factor):
    (tmp_path / "m.jsonl").write_text(
        as_lines(row | {"source_len": row["source_len"] * factor} for row in rows), encoding="utf-8"
    )
    with pytest.raises(UserError, match=f"line 1: .* seem to be in {unit}"):
        check_sample(ManifestIndex(tmp_path / "m.jsonl"), 0.05)


def test_aishell_targets_lose_their_spaces_unless_they_are_english(tmp_path):
    line = {"source": "/data/aishell/a.wav", "target": "a b", "source_len": 5}
    (tmp_path / "m.jsonl").write_text(as_lines([line, line | {"text_language": "en"}]))
    source = JsonSource().with_options(ReadOptions(joins_aishell_words=True))
    assert [row.text for _, row in source.read(tmp_path / "m.jsonl")] == ["ab", "a b"]


def test_the_index_is_cached_until_the_manifest_or_a_missing_file_changes(tmp_path, rows, monkeypatch):
    path, builds, build = tmp_path / "m.jsonl", [], index_file.write_index
    monkeypatch.setattr(index_file, "write_index", lambda *arguments: (builds.append(1), build(*arguments)))
    path.write_text(as_lines(without(rows, "source_len")), encoding="utf-8")
    os.rename(rows[0]["source"], tmp_path / "away")  # noqa: PTH104
    assert [read(path)[0]["source_len"], read(path)[0]["source_len"], len(builds)] == [-1, -1, 1]
    (tmp_path / "away").rename(rows[0]["source"])
    assert [read(path), read(path), len(builds)] == [rows, rows, 2]
    held = ManifestIndex(path)
    path.write_text(as_lines(rows[::-1]), encoding="utf-8")
    assert read(path) == rows[::-1]
    assert held[0].key == "u0", "a run keeps the index that it opened"


@given(
    targets=st.lists(st.text().filter(lambda text: "\xa0" not in text), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    as_array=st.booleans(),
)
def test_any_transcript_survives_any_saving(targets, encoding, end, as_array):
    rows = [{"source": "a.wav", "source_len": 9, "target": target} for target in targets]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "m.jsonl"
        path.write_bytes(
            (json.dumps(rows, ensure_ascii=False, indent=1) if as_array else as_lines(rows, end)).encode(encoding)
        )
        assert [row["target"] for row in read(path)] == targets


@given(place=st.integers(0, 120), junk=st.binary(max_size=6), cut=st.integers(0, 6))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(place, junk, cut):
    clean = as_lines([{"key": "k", "source": "a.wav", "source_len": 90, "target": "1"}] * 2).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "m.jsonl"
        path.write_bytes(clean[:place] + junk + clean[place + cut :])
        try:
            assert len(read(path)) == 2
        except UserError as error:
            assert "m.jsonl, line" in str(error)
