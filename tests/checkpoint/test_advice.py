"""Which file a run advises."""

import pytest

from ds_train.checkpoint.forgetting import points_lost
from ds_train.checkpoint.ledger import Average, Blend, BlendCandidate, Checkpoint, Ledger, Provenance
from ds_train.monitoring import model_card
from ds_train.monitoring.summary import changes, recommended, regression_from_start, setbacks


def scores(cer, loss):
    return {"valid": {"cer": cer, "loss": loss}}


@pytest.mark.parametrize(
    ("first", "second", "average", "expected"),
    [
        ((5, 1.0), (4, 2.0), (6, 0.5), "model.pt.best"),
        ((5, 1.0), (4, 2.0), (3, 9.0), "model.pt.avg2"),
        ((5, 1.0), (4, 2.0), (4, 2.1), "model.pt.best"),
        ((5, 1.0), (4, 2.0), (4, 1.9), "model.pt.avg2"),
        ((4, 1.0), (4, 2.0), (4, 1.5), "model.pt.ep1"),  # model.pt.best is the newer of the two
        ((4, 1.0), (4, 2.0), (None, None), "model.pt.ep1"),
        ((4, 1.0), (4, 1.0), (4, 1.0), "model.pt.avg2"),
    ],
)
def test_the_ranking_stat_decides_and_ties_go_to_the_lower_loss(first, second, average, expected):
    checkpoints = [
        Checkpoint(name=f"model.pt.ep{step}", step=step, scores=scores(*pair))
        for step, pair in [(1, first), (2, second)]
    ]
    mean = Average(name="model.pt.avg2", sources=("model.pt.ep1", "model.pt.ep2"), scores=scores(*average))
    assert recommended(Ledger(checkpoints=checkpoints, ranked_by="cer", average=mean))[0] == expected


def test_the_verdict_on_a_blend_covers_a_set_that_was_added_for_it():
    trials = [
        BlendCandidate(share=0, scores={"valid": {"wer": 60}, "general": {"wer": 7}}),
        BlendCandidate(share=0.25, scores={"valid": {"wer": 35}, "general": {"wer": 7.5}}),
    ]
    blend = Blend(name="model.pt.blend", source="", share=0.25, trials=trials, metric="wer", limit=1, fingerprint="")
    ledger = Ledger(ranked_by="wer", start_scores={"valid": {"wer": 60}}, blend=blend)
    said = [str(change) for change in changes(ledger)]
    assert said == ["valid: better, WER 60.00% to 35.00%", "general: worse, WER 7.00% to 7.50%"]


@pytest.mark.parametrize(("tuned", "is_worse"), [(30, False), (31, False), (88, True), (None, True)])
def test_only_a_run_that_never_reached_its_start_is_worse(tuned, is_worse):
    checkpoints = [Checkpoint(name="model.pt.ep1", step=1, scores=scores(tuned, 1.0))]
    ledger = Ledger(checkpoints=checkpoints, ranked_by="cer", start_scores=scores(31, 2.0))
    assert bool(regression_from_start(ledger)) is is_worse


def test_a_low_mean_over_the_batches_that_stayed_finite_does_not_win():
    sound = Checkpoint(name="model.pt.ep1", step=1, scores={"valid": {"loss": 2.0}})
    overflowing = Checkpoint(name="model.pt.ep2", step=2, scores={"valid": {"loss": 1.0, "non_finite_batches": 9}})
    assert Ledger(checkpoints=[sound, overflowing]).best == sound


def test_each_set_is_judged_by_a_stat_that_suits_it():
    def on_each_set(wer, cer, inserted):
        return {"en": {"wer": wer, "cer": cer}, "th": {"wer": wer, "cer": cer}, "noise": {"inserted_words": inserted}}

    ledger = Ledger(
        checkpoints=[Checkpoint(name="model.pt.ep1", step=1, scores=on_each_set(40, 9, 12))],
        ranked_by="wer",
        start_scores=on_each_set(50, 5, 3),
        provenance=Provenance(sets_without_spaces=("th",)),
    )
    assert [str(change) for change in changes(ledger)] == [
        "en: better, WER 50.00% to 40.00%",
        "th: worse, CER 5.00% to 9.00%",
        "noise: worse, inserted words 3 to 12",
    ]
    assert points_lost(on_each_set(50, 5, 12), ledger.start_scores, "wer") == 9


def test_the_model_card_names_no_path_of_a_validation_set():
    by_path = {"/home/me/de/dev.jsonl": {"loss": 1.0}, "/home/me/fr/dev.jsonl": {"loss": 2.0}}
    card = model_card.text(Ledger(checkpoints=[Checkpoint(name="a", step=1, scores=by_path)]), "a", "")
    assert "dev 1 loss" in card
    assert "home" not in card


@pytest.mark.parametrize(("cer", "warns"), [(100.0, True), (60.0, False)])
def test_a_model_that_gets_nothing_right_is_named_even_if_it_is_no_worse_than_its_start(cer, warns):
    checkpoint = Checkpoint(name="model.pt.ep1", step=1, scores=scores(cer, 3.0))
    ledger = Ledger(ranked_by="cer", checkpoints=[checkpoint], start_scores=scores(100.0, 13.0))
    assert any("has not learnt to transcribe" in message for message in setbacks(ledger)) == warns
