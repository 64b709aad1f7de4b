"""Tables as spreadsheets save them."""

import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from tests.support.processes import run
from tests.support.runs import RECIPES, json_lines, write_lines

HEADER = ["audio", "text", "speaker"]
ROWS = [["a.wav", "007", "Ann"], ["b.wav", 'one, two; "three"', ""], ["c.wav", "你好", "Bo"]]
CLEAN = [("a.wav", "007", {"speaker": "Ann"}), ("b.wav", 'one, two; "three"', {}), ("c.wav", "你好", {"speaker": "Bo"})]


def saved(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def read(folder, content, name="a.csv", **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    index = ManifestIndex(folder / name, ReadOptions(columns))
    return [(index[row].clip.path, index[row].text, index[row].fields) for row in range(len(index))]


SPELLINGS = {
    "clean": saved([HEADER, *ROWS]),
    "BOM": saved([HEADER, *ROWS]).encode("utf-8-sig"),
    "semicolons": saved([HEADER, *ROWS], delimiter=";"),
    "Unicode text": saved([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "CR": saved([HEADER, *ROWS], lineterminator="\r"),
    "all quoted": saved([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "empty rows": saved([[], HEADER, ["", "", ""], *ROWS, ["", "", ""], []]),
    "a title": saved([["Calls, May", "", ""], ["", "", ""], HEADER, *ROWS], delimiter=";"),
    "a line that names the separator": "sep=;\n" + saved([HEADER, *ROWS], delimiter=";"),
    "other case and spaces": saved([[" AUDIO ", "Text", "Speaker"], *ROWS]),
    "empty columns": saved([["", *row, "", ""] for row in [HEADER, *ROWS]], delimiter="\t"),
    "joined files": saved([HEADER, *ROWS[:1]]).encode("utf-8-sig") + saved([HEADER, *ROWS[1:]]).encode("utf-8-sig"),
    "a name with a comma and a line break": saved(
        [["audio", "size,\nkB", *HEADER[1:]], *([row[0], "", *row[1:]] for row in ROWS)]
    ),
    "a separator after each row": saved([HEADER, *([*row, ""] for row in ROWS)]),
    "protected zeros": saved([HEADER, ["a.wav", '="007"', "Ann"], *ROWS[1:]]),
    "a text of two lines": saved([HEADER, *ROWS]).replace("one, two", "one,\ntwo"),
}


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_table(tmp_path, spelling, name):
    assert read(tmp_path, SPELLINGS[spelling], name) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Title\nDatei;Inhalt\na.wav;1",
            "line 2: found no column for the audio among: Datei, Inhalt.*dataset_conf.columns",
        ),
        ("a.wav,one\nb.wav,two", "line 1: found no column.*in a header"),
        ("path,text,sentence\na.wav,1,2", "text and sentence could each hold the text"),
        ("path,text\na.wav,one, two", "line 2: 3 cells under 2 columns"),
        ('path,text\na.wav,"one\nb.wav,two\n', "line 2: a quote is not closed"),
        ('path,text\na.wav,"one\nb.wav,two"\n', "line 2: a quote is not closed"),
        ("path,text,,\na.wav,one, two", "line 2: 3 cells under 2 columns"),
        ("path,text,notes\na.wav,1,\nb.wav,one, two,", "line 3: 4 cells under 3 columns"),
        ('path\ttext\tspeaker\na.wav\t"one\ntwo"\tAnn', "line 2: a quote is not closed"),
        ("path,text,von,end\na.wav,1,2,3", "no column for the start of a span"),
        ("path,text\na.wav,1\n,2", "line 3: the audio is missing from column path"),
        ("path\ttext\na.wav", "line 2: the text is missing"),
        ("path,text\na.wav,1.38E+10", "line 2: a spreadsheet has rounded"),
        ("path\ttext\tstart\tend\na.wav\t1\t1,500\t2", "start must be a number"),
        ("path,text\na.wav,café".encode("cp1252"), "line 2: the encoding is not UTF-8"),
    ],
    ids=lambda value: "",
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        read(tmp_path, content)


def test_columns_are_named_by_the_setting_which_also_wins_over_a_usual_name(tmp_path):
    table = "Datei;text;Inhalt\na.wav;1;2"
    assert read(tmp_path, table, source="datei", target="Inhalt") == [("a.wav", "2", {"text": "1"})]
    assert read(tmp_path, table, source="Datei") == [("a.wav", "1", {"inhalt": "2"})]


def test_a_span_may_have_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text("file;text;start;end\na.wav;1;0,5;1,750")
    assert astuple(ManifestIndex(tmp_path / "a.csv")[0].clip)[1:3] == (0.5, 1.75)


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("start,duration", "8,1.5"),
        ("offset,end", "8,9.5"),
        ("begin_time,end_time", "8,9.5"),
        ("Start (s),End (s)", "8,9.5"),
        ("offset,duration,start_time,end_time", "8,1.5,0.2,1.3"),
    ],
)
def test_each_way_to_write_a_span(tmp_path, names, cells):
    (tmp_path / "a.csv").write_text(f"file,text,{names}\na.wav,1,{cells}")
    assert astuple(ManifestIndex(tmp_path / "a.csv")[0].clip)[1:3] == (8, 9.5)


def test_common_voices_quotes(tmp_path):
    written = ['"Open', '"Whole."', '"Hi," he said.', '"""Hi,"" he said."']
    table = "client_id\tpath\tsentence\n" + "".join(f"c\ta.mp3\t{sentence}\n" for sentence in written)
    assert [text for _, text, _ in read(tmp_path, table, "train.tsv")] == [*written[:3], '"Hi," he said.']
    all_quoted = saved([["client_id", "path", "sentence"], ["c", "a.mp3", "Hi"]], delimiter="\t", quoting=csv.QUOTE_ALL)
    assert read(tmp_path, all_quoted, "train.tsv") == [("a.mp3", "Hi", {"client_id": "c"})]


@given(
    texts=st.lists(st.text("ab 0,;|\t\"'你").map(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_a_csv(texts, separator, encoding):
    content = saved([["text", "path"], *([text, "a.wav"] for text in texts)], delimiter=separator).encode(encoding)
    with tempfile.TemporaryDirectory() as folder:
        assert [text for _, text, _ in read(Path(folder), content)] == texts


def sensevoice_labels(paths):
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe
    from ds_train.utils import log

    log.set_up()
    values = load_recipe(str(RECIPES), "sensevoice", [])
    datasets = [FunasrModel(values).open_dataset(path, parse_settings(values), training=True) for path in paths]
    return [[dataset.load(row)["text"].tolist() for row in range(len(dataset))] for dataset in datasets]


def test_a_language_column_reaches_sensevoice(tmp_path, families):
    wav = json_lines(families / "train.jsonl")[0]["source"]
    tags = {"en": "en", "zh-CN": "zh", "English": "en", "en_US": "en", "xx": "zh"}
    (tmp_path / "a.csv").write_text(saved([["path", "text", "Locale"], *([wav, "1", name] for name in tags)]))
    lines = [{"source": wav, "target": "1", "text_language": f"<|{tag}|>"} for tag in tags.values()]
    finished = run(sensevoice_labels, [tmp_path / "a.csv", write_lines(tmp_path / "a.jsonl", lines)])
    from_table, from_jsonl = finished.value
    assert from_table == from_jsonl
    assert from_table[0] != from_table[1]
    assert "a.csv, line 6: the model has no tag for the language 'xx'" in finished.output
