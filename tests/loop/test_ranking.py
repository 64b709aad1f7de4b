"""Any stat of the model's own can rank the checkpoints."""

import pytest
import torch

import ds_train
from ds_train.config.settings import TrainSettings
from tests.support import toy
from tests.support.processes import run
from tests.support.runs import assert_close, ledger, weights

F1_BY_EPOCH = [0.3, 0.9, 0.1, 0.8, 0.5, 0.2, 0.95]


class Scripted(toy.Toy):
    """Reports `f1` only in validation, and only for batches of route 2."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, **batch):
        loss, stats, weight = super().forward(**batch)
        self.steps += self.training
        if not self.training and batch["route"] == 2:
            stats["f1"] = stats["quality"] = F1_BY_EPOCH[self.steps - 1]
        return loss, stats, weight


def train(output, **options):
    options = {"avg_keep_nbest_models_type": "f1", "keep_nbest_models": 2, "avg_nbest_model": 2} | options
    return run(toy.train, output, toy.batches(1), toy.batches(3), model=Scripted(), max_epoch=7, **options)


@pytest.mark.parametrize(("higher", "best", "last_epoch"), [(True, [2, 4], 5), (False, [3, 6], 6), (None, [2, 4], 5)])
def test_it_chooses_what_is_kept_and_averaged_and_when_to_stop(tmp_path, higher, best, last_epoch):
    printed = train(tmp_path, higher_is_better=higher, early_stopping_patience=3, ranks=2).ok().output
    assert {entry["step"] for entry in ledger(tmp_path)["checkpoints"]} == {*best, last_epoch}
    first, second = (weights(tmp_path / f"model.pt.ep{epoch}") for epoch in best)
    assert_close(tmp_path / "model.pt.best", first)
    mean = {name: (first[name] + second[name]) / 2 for name in first} | {"steps": first["steps"]}
    assert_close(tmp_path / "model.pt.avg2", mean, 1e-7)
    assert "valid f1" in printed


def test_another_direction_ranks_a_finished_run_again_and_resets_its_patience(tmp_path):
    options = {"early_stopping_patience": 3, "keep_nbest_models": 0}
    train(tmp_path, higher_is_better=False, **options).ok()
    train(tmp_path, higher_is_better=True, **options).ok()
    assert_close(tmp_path / "model.pt.best", tmp_path / "model.pt.ep7")
    train(tmp_path, higher_is_better=False, **options).ok()
    assert_close(tmp_path / "model.pt.best", tmp_path / "model.pt.ep3")
    assert ledger(tmp_path)["average"]["sources"] == ["model.pt.ep3", "model.pt.ep6"]


@pytest.mark.parametrize(
    ("stat", "higher"), [("acc_rich", True), ("macro_F1", True), ("loss_acc", False), ("rmse", False), ("reward", None)]
)
def test_a_stats_name_gives_its_direction(stat, higher):
    assert TrainSettings(avg_keep_nbest_models_type=stat).own_stat_direction is higher


def test_a_stat_whose_name_gives_no_direction_is_refused_before_step_1(tmp_path):
    finished = train(tmp_path, avg_keep_nbest_models_type="quality", hooks=[NoStep()])
    assert "UserError: the name quality does not say whether more or less" in finished.output


class NoStep(ds_train.Hook):
    def before_step(self, run):
        raise AssertionError


def test_a_stat_that_the_model_never_reports_is_refused_before_step_1(tmp_path):
    finished = train(tmp_path, avg_keep_nbest_models_type="F1", hooks=[NoStep()])
    assert "UserError: train_conf.avg_keep_nbest_models_type=F1 is not known. Did you mean f1?" in finished.output
