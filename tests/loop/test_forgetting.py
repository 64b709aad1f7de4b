"""`max_forgetting`: the blends beside ones that are made by hand, and decoded by the model's own library."""

import shutil

import jiwer
import pytest
import torch

from ds_train.checkpoint import forgetting
from ds_train.checkpoint.ledger import Blend, BlendCandidate
from ds_train.metrics.normalization import words
from ds_train.monitoring import summary
from tests.support import tiny_whisper, toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import LEARNS, assert_close, json_lines, ledger, recipe, stock_decode, weights, write_lines

SHARES = (0, 0.25, 0.5, 0.75, 1)


def by_hand(start, tuned, share):
    return {name: (1 - share) * start[name] + share * tensor for name, tensor in tuned.items()}


def relabelled(manifest, path):
    """Two vowels swap their names, so that whatever is learnt of the new ones is forgotten of the old."""
    swap = str.maketrans("12", "21")
    return write_lines(path, [row | {"target": row["target"].translate(swap)} for row in json_lines(manifest)])


@pytest.fixture(scope="module")
def tuning(tmp_path_factory, vowels):
    """A folder with a trained model and its tuned copy, and the arguments that tuned it."""
    folder = tmp_path_factory.mktemp("forgetting")
    cli(*recipe(vowels, folder / "base", *LEARNS, "++train_conf.max_epoch=6", name="transformer")).ok()
    validation = relabelled(vowels / "val.jsonl", folder / "val.jsonl")
    arguments = (
        f"++model={folder}/base",
        f"++train_data_set_list={relabelled(vowels / 'train.jsonl', folder / 'new.jsonl')}",
        f"++valid_data_set_list={{new:{validation},old:{vowels}/val.jsonl}}",
        "++train_conf.max_epoch=4",
    )
    env = {"DS_TRAIN_TEST_REPORT": "1"}
    output = cli(*arguments, f"++output_dir={folder}/tuned", "++train_conf.max_forgetting=100", env=env).ok().output
    return folder, arguments, output


def stock_error_rates(folder, manifests, scratch):
    """By share, and then by set."""
    source = ledger(folder / "tuned")["blend"]["source"]
    rates = []
    for share in SHARES:
        blend = by_hand(weights(folder / "base/model.pt"), weights(folder / "tuned" / source), share)
        torch.save({"state_dict": blend}, scratch / "blend.pt")
        sources = [row["source"] for row in json_lines(manifests[0])]
        heard, _ = stock_decode(sources, 16, model=str(folder / "tuned"), init_param=str(scratch / "blend.pt"))
        heard = ["".join(words(text)) for text in heard]
        rates.append([100 * jiwer.cer([row["target"] for row in json_lines(path)], heard) for path in manifests])
    return rates


@pytest.mark.learns
def test_the_recommended_blend_is_the_best_within_each_limit(tmp_path, vowels, tuning):
    folder, arguments, output = tuning
    rates = run(stock_error_rates, folder, [folder / "val.jsonl", vowels / "val.jsonl"], tmp_path).value
    blend = ledger(folder / "tuned")["blend"]
    scored = [[trial["scores"][name]["cer"] for name in ("new", "old")] for trial in blend["trials"]]
    assert scored == [pytest.approx(pair) for pair in rates]
    assert rates[-1][0] < rates[0][0] - 15 and rates[-1][1] > rates[0][1] + 15

    report = (folder / "tuned/report.html").read_text()
    for new, old in rates:
        assert any(f"{new:.2f}" in line and f"{old:.2f}" in line for line in output.splitlines() if "% " in line)
        assert f"<td>{new:.2f}</td><td>{old:.2f}</td>" in report
    assert f"use {folder}/tuned/model.pt.blend" in output
    assert "has changed" not in output

    copy = shutil.copytree(folder / "tuned", tmp_path / "copy")
    for limit in (100, 10):
        again = cli(*arguments, f"++output_dir={copy}", f"++train_conf.max_forgetting={limit}").ok()
        assert "scoring the blend" not in again.output
        share = ledger(copy)["blend"]["share"]
        new, old = rates[SHARES.index(share)]
        assert old <= rates[0][1] + limit
        assert new == min(new for new, old in rates if old <= rates[0][1] + limit)
        expected = by_hand(weights(folder / "base/model.pt"), weights(copy / blend["source"]), share)
        assert_close(copy / "model.pt.blend", expected, 1e-6)

    assert "exported model.pt.blend" in cli("export", copy, tmp_path / "export").ok().output
    assert_close(tmp_path / "export/model.pt", copy / "model.pt.blend")


def test_the_blend_stays_without_the_setting_and_comes_back_if_it_is_lost(tmp_path, tuning):
    folder, arguments, _ = tuning
    copy = shutil.copytree(folder / "tuned", tmp_path / "copy")
    (copy / "model.pt.blend").unlink()
    assert "made again" in cli(*arguments, f"++output_dir={copy}", "++train_conf.max_forgetting=100").ok().output
    assert_close(copy / "model.pt.blend", folder / "tuned/model.pt.blend")
    assert f"use {copy}/model.pt.blend" in cli(*arguments, f"++output_dir={copy}").ok().output
    assert_close(copy / "model.pt.blend", folder / "tuned/model.pt.blend")

    other_start = (f"++model={folder}/tuned", f"++output_dir={copy}", "++train_conf.max_forgetting=1")
    cli(*arguments, *other_start).refused("has other weights")


@pytest.mark.parametrize(("ranks", "stage", "lora"), [matrix(2, 3, False), matrix(1, 0, True), matrix(2, 2, False)])
def test_a_finished_whisper_run_is_blended_on_request(tmp_path, whisper, corpus, ranks, stage, lora):
    old = relabelled(corpus / "val.jsonl", tmp_path / "old.jsonl")
    sets = f"++valid_data_set_list={{new:{corpus}/val.jsonl,old:{old}}}"
    arguments = [word for word in tiny_whisper.tune(whisper, corpus, tmp_path / "out") if "valid_data" not in word]
    arguments += [sets, "++optim_conf.lr=0.01", f"++lora_only={lora}", "++train_conf.decode_max_utterances=4"]
    cli(*arguments).ok()
    zero = toy.zero_json(tmp_path, stage)
    cli("--deepspeed_config", zero, *arguments, "++train_conf.max_forgetting=1000", ranks=ranks).ok()

    state = ledger(tmp_path / "out")
    losses = [trial["scores"]["new"]["loss"] for trial in state["blend"]["trials"]]
    assert losses[0] == pytest.approx(state["start_scores"]["new"]["loss"], rel=1e-5)
    assert losses[-1] == pytest.approx(state["average"]["scores"]["new"]["loss"], rel=1e-5)
    if not lora:
        halfway = by_hand(run(tiny_whisper.state_dict, whisper).value, weights(tmp_path / "out/model.pt"), 0.5)
        assert losses[2] == pytest.approx(run(loss_with, whisper, halfway, corpus / "val.jsonl").value, rel=1e-5)
    assert not list((tmp_path / "out").glob("model.pt.blend?*"))


def loss_with(folder, tensors, manifest):
    model, processor = tiny_whisper.load(folder)
    model.load_state_dict(tensors)
    return model(**tiny_whisper.batch(processor, json_lines(manifest))).loss.item()


@pytest.mark.parametrize(
    ("rates", "share", "verdict"),
    [
        ([(40, 17, 5), (35, 17, 5), (30, 18, 5), (29, 19, 5), (28, 22, 5)], 0.5, "has 50% of tuned"),
        ([(40, 17, 5), (35, 17, 5), (30, 17, 7), (29, 17, 7), (28, 17, 7)], 0.25, "has 25% of tuned"),
        ([(40, 17, 5), (35, 19, 5), (30, 19, 5), (29, 19, 5), (28, None, 5)], 0, "only the starting weights qualify"),
        ([(40, 17, 5), (41, 17, 5), (42, 17, 5), (43, 19, 5), (None, 9, 5)], 0, "is better than the starting"),
    ],
)
def test_the_choice_and_what_is_said_of_it(rates, share, verdict):
    trials = [
        BlendCandidate(share=each, scores={name: {"wer": rate} for name, rate in zip("abc", row, strict=True)})
        for each, row in zip(SHARES, rates, strict=True)
    ]
    assert forgetting.choose(trials, "wer", limit=1).share == share
    blend = Blend(name="", source="tuned", share=share, trials=trials, metric="wer", limit=1, fingerprint="")
    assert verdict in summary.blend_verdict(blend)


def test_what_it_needs_is_asked_for_before_training(tmp_path, corpus):
    limited = recipe(corpus, tmp_path / "out", "++train_conf.max_forgetting=1")
    cli(*limited).refused("a second validation set")
    limited = [word for word in limited if "valid_data" not in str(word)]
    limited.append(f"++valid_data_set_list=[{corpus}/val.jsonl,{corpus}/train.jsonl]")
    cli(*limited).refused("trained weights to start from")
    cli(*limited, f"++init_param={tmp_path}/out/model.pt").refused("Choose another output_dir")
