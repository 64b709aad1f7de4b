"""Decoding in validation, `ds-train evaluate`, and the report, on a model that has learnt to transcribe."""

import base64
import json
import re

import jiwer
import pytest

from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import LEARNS, assert_close, json_lines, ledger, metrics, recipe, stock_decode, write_lines

pytestmark = pytest.mark.learns


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory, vowels):
    """The validation set, with wrong references. If there were no errors to count, any scoring would agree."""
    lines = json_lines(vowels / "val.jsonl")
    lines[0]["target"] = "9" + lines[0]["target"][1:]  # one substitution: no vowel is labelled 9
    lines[1]["target"] += "99"  # two deletions
    lines[3]["target"] = lines[3]["target"][:-3]  # three insertions
    return write_lines(tmp_path_factory.mktemp("mislabelled") / "val.jsonl", lines)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, vowels, mislabelled):
    output = tmp_path_factory.mktemp("trained")
    ranking = ("++train_conf.avg_keep_nbest_models_type=cer", "++train_conf.max_epoch=8")
    cli(*recipe(vowels, output, *LEARNS, *ranking, name="transformer", val=mislabelled)).ok()
    return output


def jiwers_cer(folder, name, lines):
    texts, _ = run(
        stock_decode, [line["source"] for line in lines], 16, model=str(folder), init_param=str(folder / name)
    ).value
    return 100 * jiwer.cer([line["target"] for line in lines], [text.replace(" ", "") for text in texts])


def tune(manifest, parent, output, *overrides):
    sets = (f"++train_data_set_list={manifest}", f"++valid_data_set_list={manifest}")
    return (f"++model={parent}", *sets, f"++output_dir={output}", "++train_conf.max_epoch=1", *overrides)


@pytest.mark.matrix
def test_a_conformer_learns_real_speech(tmp_path, digits):
    larger = ("++encoder_conf.output_size=64", "++encoder_conf.num_blocks=2")
    gentler = ("++optim_conf.lr=0.004", "++scheduler_conf.warmup_steps=100", "++train_conf.max_epoch=10")
    cli(*recipe(digits, tmp_path, *LEARNS, *larger, *gentler, "++train_conf.decode=true", name="conformer")).ok()
    cer = metrics(tmp_path, "val")[-1]["cer"]
    assert cer < 40
    assert cer == pytest.approx(jiwers_cer(tmp_path, "model.pt", json_lines(digits / "val.jsonl")))


def test_cer_ranks_and_the_average_is_scored(trained, mislabelled):
    rows, book = metrics(trained, "val"), ledger(trained)
    assert 0 < min(row["cer"] for row in rows) < 25, "the model has to learn and to err, or any scoring would agree"
    assert book["ranked_by"] == "cer"
    best = sorted(rows, key=lambda row: (row["cer"], -row["step"]))[:2]
    assert book["average"]["sources"] == [f"model.pt.ep{row['epoch']}" for row in best]
    assert book["average"]["scores"]["valid"]["cer"] == pytest.approx(
        jiwers_cer(trained, "model.pt.avg2", json_lines(mislabelled))
    )


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 0), matrix(2, 3)])
def test_cer_equals_jiwers_on_stock_decoding_and_leaves_the_weights_alone(tmp_path, trained, mislabelled, ranks, stage):
    lines = json_lines(mislabelled)[:10]  # two batches, to train on and to decode
    manifest = write_lines(tmp_path / "val.jsonl", lines)
    for name, metric in (("on", "cer"), ("off", "loss")):
        options = (
            f"++train_conf.avg_keep_nbest_models_type={metric}",
            "++train_conf={max_epoch:2,decode_batch_size:5}",
            "--deepspeed_config",
            toy.zero_json(tmp_path, stage),
        )
        cli(*tune(manifest, trained, tmp_path / name, *options), ranks=ranks).ok()
    assert_close(tmp_path / "on/model.pt", tmp_path / "off/model.pt")
    assert metrics(tmp_path / "on", "val")[-1]["cer"] == pytest.approx(jiwers_cer(tmp_path / "on", "model.pt", lines))
    assert "cer" not in metrics(tmp_path / "off", "val")[-1]


def test_decoding_with_dither_is_the_same_on_any_number_of_ranks_and_can_be_bounded(tmp_path, trained, vowels):
    options = (
        "++frontend_conf.dither=2000.0",  # loud enough to cause errors, which then depend on the draws
        "++optim_conf.lr=0.0",
        "++train_conf.decode_max_utterances=20",
        "++train_conf.decode_batch_size=3",
    )
    for ranks in (1, 2):
        cli(*tune(vowels / "val.jsonl", trained, tmp_path / str(ranks), *options), ranks=ranks).ok()
    rates = {row["cer"] for ranks in "12" for row in metrics(tmp_path / ranks, "val")}
    lines = json_lines(vowels / "val.jsonl")
    length = sum(len(lines[number * 31 // 20]["target"]) for number in range(20))
    assert len(rates) == 1
    assert (errors := rates.pop() * length / 100) == pytest.approx(round(errors))
    assert errors > 0
    assert b"hypotheses/val" in next((tmp_path / "1/tensorboard").iterdir()).read_bytes()


def test_evaluate(tmp_path, trained, mislabelled):
    lines, path = json_lines(mislabelled), tmp_path / "heard.jsonl"
    arguments = ("evaluate", trained, mislabelled, "--checkpoint", "model.pt.best", "--hypotheses", path)
    result = json.loads(cli(*arguments, "--json").ok().output.splitlines()[-1])
    assert result["cer"] == pytest.approx(jiwers_cer(trained, "model.pt.best", lines))
    assert result["cer"] == pytest.approx(min(row["cer"] for row in metrics(trained, "val")))
    heard = json_lines(path)
    assert [(row["key"], row["reference"]) for row in heard] == [(line["key"], line["target"]) for line in lines]
    theirs = jiwer.process_characters(
        [row["reference"] for row in heard], [row["hypothesis"].replace(" ", "") for row in heard]
    )
    printed = cli(*arguments).ok().output
    assert (
        f"{theirs.substitutions} substitutions, {theirs.deletions} deletions, {theirs.insertions} insertions" in printed
    )
    assert f"worst utterances:\n  {result['worst'][0]['key']}" in printed


def test_evaluate_prints_valid_json_whatever_the_keys_hold(tmp_path, trained, vowels):
    key = "长\x1b[2J\x7f\x85\ud800"
    line = json_lines(vowels / "val.jsonl")[0] | {"key": key, "target": "0" * 20}
    (tmp_path / "odd.jsonl").write_text(json.dumps(line))
    output = cli("evaluate", trained, tmp_path / "odd.jsonl", "--json", "--hypotheses", tmp_path / "heard").ok().output
    printed = output.splitlines()[-1]
    assert printed.isprintable()
    assert "长" in printed
    assert json.loads(printed)["worst"][0]["key"] == json_lines(tmp_path / "heard")[0]["key"] == key


@pytest.mark.matrix
def test_harmful_tuning_is_said_plainly_and_the_report_shows_both_runs(tmp_path, trained, vowels):
    lines = json_lines(vowels / "val.jsonl")
    other_digits = str.maketrans("12345", "67890")
    wrong = [line | {"target": line["target"].translate(other_digits)} for line in lines]
    wrong[0] |= {"key": "<script>alert(1)</script>", "source": "gone.wav"}
    write_lines(tmp_path / "wrong.jsonl", wrong)
    sets = (
        f"++train_data_set_list={{{tmp_path}/wrong.jsonl:12,{vowels}/train.jsonl:0.05}}",
        f"++valid_data_set_list={{target:{tmp_path}/wrong.jsonl,general:{vowels}/val.jsonl}}",
    )
    fast = "++scheduler_conf.warmup_steps=5"
    finished = cli(
        f"++model={trained}",
        *sets,
        fast,
        f"++output_dir={tmp_path}/tuned",
        "++train_conf.max_epoch=2",
        env={"DS_TRAIN_TEST_REPORT": "1"},
    ).ok()
    assert "382 shown per epoch" in finished.output  # 31 * 12 + 200 * 0.05
    assert re.search(r"\nstart .*\nbest \(model.pt.ep.*\naverage of 2 .*\nuse ", finished.output)
    assert "CER on the validation set general rose from" in finished.output
    assert "on the validation set target rose" not in finished.output
    assert [(row["set"], row["epoch"]) for row in metrics(tmp_path / "tuned", "val")] == [
        (name, epoch) for epoch in range(3) for name in ("target", "general")
    ]
    assert "CER on the validation set general rose from" in (tmp_path / "tuned/report.html").read_text()

    cli("report", trained, tmp_path / "tuned", "-o", tmp_path / "both.html").ok()
    page = (tmp_path / "both.html").read_text()
    charts = dict(re.findall(r'alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', page))
    assert [title.split()[0] for title in charts] == ["Loss", "Word", "Character", "Accuracy", "Learning", "Throughput"]
    assert "tuned: general" in base64.b64decode(charts["Loss"]).decode()
    differing = page.split("Settings that differ")[1].split("<h2>")[0]
    assert "<td>scheduler_conf.warmup_steps</td><td>10</td><td>5</td>" in differing
    assert "token_list" not in differing
    assert "&lt;script&gt;" in page
    assert not re.search("<script|http", re.sub('base64,[^"]*', "", page))
