"""Which file a run advises."""

import pytest

from ds_train.checkpoint.ledger import Average, Blend, Checkpoint, Ledger, Trial
from ds_train.checkpoint.summary import changes, recommended


def scores(cer, loss):
    return {"valid": {"cer": cer, "loss": loss}}


@pytest.mark.parametrize(
    ("first", "second", "average", "advised"),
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
def test_the_ranking_stat_decides_and_ties_go_to_the_lower_loss(first, second, average, advised):
    checkpoints = [
        Checkpoint(name=f"model.pt.ep{step}", step=step, scores=scores(*pair))
        for step, pair in [(1, first), (2, second)]
    ]
    mean = Average(name="model.pt.avg2", sources=("model.pt.ep1", "model.pt.ep2"), scores=scores(*average))
    assert recommended(Ledger(checkpoints=checkpoints, ranked_by="cer", average=mean))[0] == advised


def test_the_verdict_on_a_blend_covers_a_set_that_was_added_for_it():
    trials = [
        Trial(share=0, scores={"valid": {"wer": 60}, "general": {"wer": 7}}),
        Trial(share=0.25, scores={"valid": {"wer": 35}, "general": {"wer": 7.5}}),
    ]
    blend = Blend(name="model.pt.blend", source="", share=0.25, trials=trials, metric="wer", limit=1, fingerprint="")
    ledger = Ledger(ranked_by="wer", start_scores={"valid": {"wer": 60}}, blend=blend)
    said = [str(change) for change in changes(ledger)]
    assert said == ["valid: better, WER 60.00% to 35.00%", "general: worse, WER 7.00% to 7.50%"]
