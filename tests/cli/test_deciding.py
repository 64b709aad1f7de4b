"""After a run: the recommended checkpoint, `evaluate --against` and `--by`, and `transcribe`."""

import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
from scipy import stats

from ds_train.speech.scoring import subtitles
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import LEARNS, assert_close, json_lines, recipe, stock_decode, write_lines

pytestmark = pytest.mark.learns


@pytest.fixture(scope="module")
def trained(tmp_path_factory, vowels):
    """Every checkpoint is kept and averaged, the untrained first ones too. So the average is not the file to use."""
    output = tmp_path_factory.mktemp("trained")
    keeping = ("++train_conf.keep_nbest_models=0", "++train_conf.avg_nbest_model=8", "++train_conf.max_epoch=8")
    ranking = "++train_conf.avg_keep_nbest_models_type=cer"
    finished = cli(*recipe(vowels, output, *LEARNS, *keeping, ranking, name="transformer")).ok()
    (output / "printed.txt").write_text(finished.output)
    return output


@pytest.fixture(scope="module")
def recommended(trained):
    return re.search(r"\nuse .*/(model\S+)\n", (trained / "printed.txt").read_text()).group(1)


@pytest.fixture(scope="module")
def lines(vowels):
    rows = json_lines(vowels / "test.jsonl")[:60]
    return [row | {"Speaker": ["Ann", "ann ", "Bo"][number % 3]} for number, row in enumerate(rows)]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory, lines):
    return write_lines(tmp_path_factory.mktemp("manifest") / "test.jsonl", lines)


def printed_json(*arguments, **options):
    output = cli(*arguments, "--json", **options).ok().output
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def heard_by(folder, name, lines):
    sources = [line["source"] for line in lines]
    texts, _ = run(stock_decode, sources, 16, model=str(folder), init_param=str(folder / name)).value
    return [text.replace(" ", "") for text in texts]


def error_counts(lines, texts):
    return np.array(
        [round(jiwer.cer(line["target"], text) * len(line["target"])) for line, text in zip(lines, texts, strict=True)]
    )


def test_every_command_means_the_file_that_the_summary_names(tmp_path, trained, recommended, lines):
    assert not recommended.startswith("model.pt.avg")
    assert f"exported {recommended} " in cli("export", trained, tmp_path / "export").ok().output
    assert_close(tmp_path / "export/model.pt", trained / recommended)
    assert printed_json("status", trained)[0]["advised"] == recommended
    assert printed_json("transcribe", trained, lines[0]["source"])[0]["checkpoint"] == recommended
    cli("report", trained, "-o", tmp_path / "report.html").ok()
    assert f"Use <code>{recommended}</code>" in (tmp_path / "report.html").read_text()

    cli("export", trained, tmp_path / "average", "--checkpoint", "model.pt.avg8").ok()
    assert_close(tmp_path / "average/model.pt", trained / "model.pt.avg8")


def test_plain_evaluate_scores_the_recommended_file_and_not_the_newest(tmp_path, trained, manifest, lines):
    folder = shutil.copytree(trained, tmp_path / "out")
    (folder / "model.pt").unlink()
    shutil.copy(folder / "model.pt.ep1", folder / "model.pt")
    recommended = printed_json("status", folder)[0]["advised"]
    (result,) = printed_json("evaluate", folder, manifest, cwd=tmp_path)
    assert result["checkpoint"] == recommended
    heard = [row["hypothesis"].replace(" ", "") for row in json_lines(tmp_path / result["hypotheses"])]
    assert heard == heard_by(trained, recommended, lines)


@pytest.mark.parametrize("ranks", [1, matrix(2)])
def test_against_gives_both_rates_and_scipys_interval(trained, recommended, lines, manifest, ranks):
    arguments = ("evaluate", trained, manifest, "--against", trained / "model.pt.ep1", "--by", "speaker")
    (result,) = printed_json(*arguments, ranks=ranks)
    against = result["against"]
    ours, theirs = (error_counts(lines, heard_by(trained, name, lines)) for name in (recommended, "model.pt.ep1"))
    lengths = np.array([len(line["target"]) for line in lines])
    assert (result["checkpoint"], against["checkpoint"]) == (recommended, "model.pt.ep1")
    assert [result["cer"], against["cer"]] == pytest.approx(
        [100 * side.sum() / lengths.sum() for side in (ours, theirs)]
    )

    def points(extra, lengths, axis):
        return 100 * extra.sum(axis) / lengths.sum(axis)

    low, high = stats.bootstrap(
        (ours - theirs, lengths), points, paired=True, method="percentile", rng=1
    ).confidence_interval
    assert against["cer_interval"] == pytest.approx([low, high], abs=0.05 * (high - low))
    assert against["verdict"] == "better"
    gains = {line["key"]: gain for line, gain in zip(lines, theirs - ours, strict=True)}
    assert [gains[row["key"]] for row in against["improved"]] == sorted(gains.values(), reverse=True)[:5]

    groups = result["by"]["groups"]
    assert {name: group["utterances"] for name, group in groups.items()} == {"Ann": 40, "Bo": 20}
    assert groups["Bo"]["against"]["cer"] == pytest.approx(100 * theirs[2::3].sum() / lengths[2::3].sum())


def test_the_verdict_is_said_in_words(trained, recommended, manifest):
    printed = cli("evaluate", trained / "model.pt.ep1", manifest, "--against", trained).ok().output
    assert f"against: {trained / recommended}\n" in printed
    assert "\nverdict: worse on this set, by " in printed
    assert "most harmed:" in printed


def test_a_model_against_itself_gives_zero(trained, manifest):
    early = trained / "model.pt.ep1"
    (result,) = printed_json("evaluate", early, manifest, "--against", early)
    against = result["against"]
    assert against["cer"] == result["cer"] > 0
    assert against["cer_interval"] == against["wer_interval"] == [0, 0]
    assert (against["verdict"], against["improved"], against["harmed"]) == ("too close to call", [], [])


def test_by_duration_and_the_commonest_confusion(tmp_path, trained, recommended, lines):
    relabelled = [line | {"target": line["target"].replace("3", "9")} for line in lines]
    manifest = write_lines(tmp_path / "relabelled.jsonl", relabelled)
    (result,) = printed_json("evaluate", trained / recommended, manifest, "--by", "Duration")
    short = sum(line["source_len"] < 100 for line in lines)
    assert result["by"]["groups"]["0 to 1 s"]["utterances"] == short > 0
    threes = sum(line["target"].count("3") for line in lines)
    assert result["confusions"][0] == {"reference": "9", "hypothesis": "3", "count": pytest.approx(threes, rel=0.2)}


def test_a_kaldi_folder_has_its_speakers_in_utt2spk(tmp_path, trained, lines):
    for name, field in (("wav.scp", "source"), ("text", "target"), ("utt2spk", "Speaker")):
        (tmp_path / name).write_text("".join(f"{line['key']} {line[field]}\n" for line in lines[:6]))
    (result,) = printed_json("evaluate", trained, tmp_path, "--by", "speaker")
    assert {name: group["utterances"] for name, group in result["by"]["groups"].items()} == {"Ann": 4, "Bo": 2}


def test_a_field_that_no_line_has_is_refused(trained, manifest):
    cli("evaluate", trained, manifest, "--by", "speakr").refused("speakr", "Speaker")


@pytest.mark.parametrize("is_tuned_again", [False, matrix(True)])
def test_transcribe_covers_the_whole_of_a_long_recording(tmp_path, trained, lines, manifest, is_tuned_again):
    pause = np.zeros(4000)
    samples = np.concatenate([part for line in lines for part in (soundfile.read(line["source"])[0], pause)])
    samples += np.random.default_rng(0).normal(0, 0.002, len(samples)) * (samples == 0)
    soundfile.write(tmp_path / "long.flac", samples, 16000)
    model = trained
    if is_tuned_again:
        model = tmp_path / "tuned"
        cli("export", trained, tmp_path / "export").ok()
        settings = (f"++train_data_set_list={manifest}", "++train_conf.max_steps=1", "++optim_conf.lr=1e-7")
        cli(f"++model={tmp_path}/export", f"++output_dir={model}", *settings).ok()
        assert "longer than 2 s is split" in cli("transcribe", model, lines[0]["source"]).ok().output
    (result,) = printed_json("transcribe", model, tmp_path / "long.flac")
    assert result["seconds"] == pytest.approx(len(samples) / 16000, abs=0.001)
    assert result["seconds"] > 60
    assert jiwer.cer("".join(line["target"] for line in lines), result["text"].replace(" ", "")) < 0.15


def test_transcribe_takes_folders_and_carries_on_past_a_bad_file(tmp_path, trained, recommended, lines):
    (tmp_path / "calls/june").mkdir(parents=True)
    paths = [tmp_path / "calls" / name for name in ("a.wav", "june/c d.WAV")]
    for line, path in zip(lines, paths, strict=False):
        shutil.copy(line["source"], path)
    (tmp_path / "calls/b.wav").write_text("not audio")
    (tmp_path / "calls/notes.txt").write_text("not audio")

    finished = cli("transcribe", trained, tmp_path / "calls")
    finished.refused("1 of the 3 files")
    assert "b.wav" in finished.output
    rows = [line.split("\t") for line in finished.output.splitlines() if "\t" in line]
    expected = dict(zip(map(str, paths), heard_by(trained, recommended, lines[:2]), strict=True))
    assert {source: text.replace(" ", "") for source, text in rows} == expected


def cues_in(text):
    """Parse subtitles into (start, end, text)."""
    clock = r"(\d\d):(\d\d):(\d\d)[,.](\d{3})"
    found = re.findall(rf"{clock} --> {clock}\n(.+)\n\n", text)
    return [
        (*(np.dot(np.array(cue[at : at + 4], int), [3600, 60, 1, 0.001]) for at in (0, 4)), cue[8]) for cue in found
    ]


def test_subtitles_follow_the_pauses_and_two_ranks_share_the_files(tmp_path, trained, lines):
    (tmp_path / "talks/june").mkdir(parents=True)
    clips = [soundfile.read(line["source"])[0] for line in lines[:6]]
    pauses = np.random.default_rng(0).normal(0, 0.002, (6, 12000))
    talks = {"a": range(3), "june/b.2": range(3, 5), "june/c": range(5, 6)}
    for name, numbers in talks.items():
        samples = np.concatenate([part for number in numbers for part in (clips[number], pauses[number])])
        soundfile.write(tmp_path / f"talks/{name}.wav", samples, 16000)

    command = ("transcribe", trained, tmp_path / "talks", "--window", 20, "--format", "srt")
    cli(*command).refused("3 recordings", "--output-dir")
    cli(*command, "--output-dir", tmp_path / "out", ranks=2).ok()
    for name, numbers in talks.items():
        cues = cues_in((tmp_path / f"out/{name}.srt").read_text())
        ends = np.cumsum([len(clips[number]) / 16000 + 0.75 for number in numbers])
        expected = [
            (end - 0.75 - len(clips[each]) / 16000, end - 0.75) for each, end in zip(numbers, ends, strict=True)
        ]
        assert np.array([cue[:2] for cue in cues]) == pytest.approx(np.array(expected), abs=0.25)
        assert jiwer.cer([lines[each]["target"] for each in numbers], [cue[2].replace(" ", "") for cue in cues]) < 0.3

    printed = cli("transcribe", trained, tmp_path / "talks/a.wav", "--window", 20, "--format", "vtt").ok().output
    assert "WEBVTT\n\n" in printed
    assert cues_in(printed) == cues_in((tmp_path / "out/a.srt").read_text())
    cli(*command, "--output-dir", tmp_path / "out").refused("a.srt exists")


def test_a_text_cannot_pose_as_subtitle_markup():
    cues = [subtitles.Cue(3661.5, 3662.0004, "a --> <b> & c")]
    assert subtitles.as_srt(cues) == "1\n01:01:01,500 --> 01:01:02,000\na -> <b> & c\n\n"
    assert subtitles.as_vtt(cues) == "WEBVTT\n\n01:01:01.500 --> 01:01:02.000\na --&gt; &lt;b&gt; &amp; c\n\n"


def test_a_wrong_path_is_refused_before_any_model_loads(tmp_path, trained):
    for arguments, words in [
        ((trained, tmp_path / "gone.wav"), "audio file not found"),
        ((trained, tmp_path), "no audio file in"),
        ((tmp_path / "gone", tmp_path), "model folder not found"),
    ]:
        finished = cli("transcribe", *arguments)
        finished.refused(words)
        assert "loading" not in finished.output.replace("loading PyTorch", "")
