import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_train.checkpoint.ledger import Checkpoint, Ledger, ResumePoint, finite_scores
from ds_train.utils.errors import UserError

SCORES = st.lists(st.sampled_from([0.1, 0.2, 0.5, 0.9, math.nan, math.inf]), min_size=1, max_size=12)


def saved(ledger, step, value, metric, keep):
    entry = Checkpoint(name=f"model.pt.ep{step}", step=step, scores=finite_scores({"valid": {metric: value}}))
    return ledger.updated(discard=()).with_checkpoint(entry, metric, keep, "set")


def best_first(values, metric):
    def is_better(a, b):
        first, second = (values[step] if math.isfinite(values[step]) else None for step in (a, b))
        if first == second:
            return a > b
        return second is None or (first is not None and (first > second if metric == "acc" else first < second))

    return sorted(range(len(values)), key=lambda a: sum(is_better(b, a) for b in range(len(values))))


@given(values=SCORES, metric=st.sampled_from(["acc", "loss", "cer"]), keep=st.integers(-1, 5))
def test_the_best_and_the_newest_are_kept_and_nothing_else_is_pruned(values, metric, keep):
    ledger, on_disk = Ledger(), set()
    for step, value in enumerate(values):
        ledger = saved(ledger, step, value, metric, keep)
        on_disk.add(f"model.pt.ep{step}")
        assert set(ledger.discard) <= on_disk
        on_disk -= set(ledger.discard)
        order = best_first(values[: step + 1], metric)
        assert (
            on_disk
            == {entry.name for entry in ledger.checkpoints}
            == {f"model.pt.ep{n}" for n in [*(order[:keep] if keep > 0 else order), step]}
        )
        assert ledger.best.step == order[0]
        assert Ledger.parse(ledger.model_dump_json().encode(), "") == ledger


@given(values=SCORES, keep=st.integers(1, 4), again=st.integers(1, 2))
def test_saving_the_last_steps_again_after_a_fall_back_changes_nothing(values, keep, again):
    ledger = Ledger()
    for step, value in enumerate(values):
        ledger = saved(ledger, step, value, "loss", keep)
    repeated = ledger
    for step in range(max(0, len(values) - again), len(values)):
        repeated = saved(repeated, step, values[step], "loss", keep)
    assert repeated.ranking() == ledger.ranking()


def test_when_all_scores_tie_the_newer_wins():
    ledger = Ledger()
    for step in range(5):
        ledger = saved(ledger, step, 0.5, "acc", 3)
    assert ledger.choose(9) == ("model.pt.ep4", "model.pt.ep3", "model.pt.ep2")


def test_a_checkpoint_without_a_score_is_not_averaged_with_scored_ones():
    assert saved(saved(Ledger(), 0, 0.5, "loss", 3), 1, math.nan, "loss", 3).choose(2) == ("model.pt.ep0",)


def test_two_resume_points_are_kept():
    ledger = Ledger()
    for step in range(3):
        ledger = ledger.with_resume_point(ResumePoint(tag=f"checkpoint-{step}", step=step, files={}))
    assert ([point.step for point in ledger.resume], ledger.discard) == ([2, 1], ("ds_state/checkpoint-0",))


@pytest.mark.parametrize(
    ("text", "message"), [(b'{"format_version": 2}', "upgrade"), (b'{"format_ver', "damaged"), (b"[]", "damaged")]
)
def test_a_ledger_that_cannot_be_read_says_why(text, message):
    with pytest.raises(UserError, match=message):
        Ledger.parse(text, "ledger.json")


def test_a_lost_checkpoint_is_pruned_where_a_whole_one_would_be():
    ledger = Ledger()
    for step, loss in enumerate([0.1, 0.2, 0.3]):
        ledger = saved(ledger, step, loss, "loss", 3)
    first, second, third = ledger.checkpoints
    lost = [entry.model_copy(update={"is_lost": True}) for entry in (first, third)]
    ledger = saved(ledger.updated(checkpoints=(lost[0], second, lost[1])), 3, 0.4, "loss", 1)
    assert ledger.discard == ("model.pt.ep2",)
    assert ledger.best == second
