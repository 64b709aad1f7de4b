"""Runs stored by cbefc3d open, whole. write_stored_runs.py says how they were made."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pytest
import torch

from tests.promises import regression, tones
from tests.promises.outputs import (
    assert_close,
    assert_identical,
    csv_rows,
    curve,
    json_lines,
    mean_of,
    metrics,
    weights_in,
)
from tests.promises.stored_programs import (
    LIBRARY_STOP,
    RECIPE_STOP,
    STEPS_PER_EPOCH,
    TRAIN_SET,
    VALID_SET,
    recipe_command,
    train_regression,
)
from tests.support.processes import cli, run

EPOCH_ENDS = [4, 8, 12, 16]


def unpack(folder):
    with tarfile.open(Path(__file__).with_name("stored_runs.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_curve(points, expected):
    assert [step for step, _ in points] == list(expected)
    assert dict(points) == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A copy that is never resumed."""
    return unpack(tmp_path_factory.mktemp("stored"))


@dataclass
class Resumed:
    """A library run that has been carried on to its end."""

    folder: Path
    printed: str
    at_stop: list  # by rank: the weights and the hooks' states when the signal came
    ranks: list  # by rank: what `train_regression` returned
    steps: list  # the numbers of the items in each step, before the stop and after it
    plain: regression.PlainLoop


@pytest.fixture(scope="module", params=[0, 2, 3], ids="stage{}".format)
def resumed(request, tmp_path_factory):
    stage = request.param
    root = unpack(tmp_path_factory.mktemp("resumed"))
    finished = run(train_regression, stage, ranks=2, cwd=root).ok()
    by_rank = [rank["last_states"]["items"]["batches"] for rank in finished.values]
    steps = [first + second for first, second in zip(*by_rank, strict=True)]
    data = [[TRAIN_SET[number] for number in numbers] for numbers in steps]
    return Resumed(
        folder=root / f"stage{stage}",
        printed=finished.output,
        at_stop=torch.load(root / f"stage{stage}_at_stop.pt", weights_only=True),
        ranks=finished.values,
        steps=steps,
        plain=regression.PlainLoop(data, regression.ADAM, regression.DECAY),
    )


class TestLibraryRun:
    def test_it_resumes_without_finding_a_change(self, resumed):
        assert "has changed" not in resumed.printed

    def test_the_weights_load_bit_for_bit(self, resumed):
        for now, then in zip(resumed.ranks, resumed.at_stop, strict=True):
            assert_identical(now["first_weights"], then["weights"])

    def test_two_hooks_of_one_class_each_get_their_own_state(self, resumed):
        now = resumed.ranks[0]["first_states"]
        then = resumed.at_stop[0]["states"]
        assert len(then["losses"]["values"]) == LIBRARY_STOP
        assert now["losses"] == then["losses"]
        assert now["numbers"] == then["numbers"]

    def test_a_hook_on_every_rank_gets_its_own_ranks_state(self, resumed):
        then = [rank["states"]["items"] for rank in resumed.at_stop]
        assert then[0] != then[1]
        assert [rank["first_states"]["items"] for rank in resumed.ranks] == then

    def test_the_interrupted_epoch_shows_each_item_once(self, resumed):
        third_epoch = regression.in_groups(resumed.steps, STEPS_PER_EPOCH)[2]
        assert sorted(number for step in third_epoch for number in step) == list(range(len(TRAIN_SET)))

    def test_adam_and_the_schedule_carry_on_as_in_a_plain_loop(self, resumed):
        assert_close(resumed.ranks[0]["last_weights"], resumed.plain.weights[16])

    def test_export_puts_back_the_frozen_tensors_that_only_the_shards_hold(self, resumed, stored, tmp_path):
        folder = stored / resumed.folder.name
        assert "frozen.weight" not in weights_in(folder / "model.pt.ep2")
        cli("export", folder, tmp_path / "export", "--checkpoint", "model.pt.ep2").ok()
        assert_close(weights_in(tmp_path / "export/model.pt"), resumed.plain.weights[8])

    def test_early_stopping_counts_the_bad_epoch_before_the_stop(self, resumed):
        assert resumed.ranks[0]["result"].steps == 4 * STEPS_PER_EPOCH

    def test_the_stored_checkpoints_stay_the_best_and_are_averaged(self, resumed, stored):
        first = weights_in(stored / resumed.folder.name / "model.pt.ep1")
        second = weights_in(stored / resumed.folder.name / "model.pt.ep2")
        assert_identical(weights_in(resumed.folder / "model.pt.best"), first)
        assert_close(weights_in(resumed.folder / "model.pt.avg2"), mean_of(first, second))
        assert not (resumed.folder / "model.pt.ep3").exists()

    def test_the_result_has_the_stored_score_of_the_best(self, resumed):
        scores = resumed.ranks[0]["result"].scores
        assert scores["valid"]["loss"] == pytest.approx(regression.loss_of(resumed.plain.weights[4], VALID_SET), 1e-5)

    def test_metrics_jsonl_has_each_step_once(self, resumed):
        training = [(row["step"], row["loss"]) for row in metrics(resumed.folder, "train")]
        assert_curve(training, resumed.plain.loss)
        assert [row["step"] for row in metrics(resumed.folder, "val")] == EPOCH_ENDS

    def test_metrics_csv_has_each_epoch_once_with_the_mean_of_all_its_steps(self, resumed):
        epochs = regression.in_groups(list(resumed.plain.loss.values()), STEPS_PER_EPOCH)
        expected = {number: mean(losses) for number, losses in enumerate(epochs, start=1)}
        rows = csv_rows(resumed.folder / "metrics.csv")
        assert_curve([(int(row["epoch"]), float(row["train/loss"])) for row in rows], expected)

    def test_tensorboard_has_each_step_once_on_each_rank(self, resumed):
        folder = resumed.folder / "tensorboard"
        assert_curve(curve(folder, "loss/train"), resumed.plain.loss)
        assert [step for step, _ in curve(folder, "loss/val")] == EPOCH_ENDS
        assert [epoch for epoch, _ in curve(folder, "epoch/train/loss")] == [1, 2, 3, 4]
        assert [step for step, _ in curve(folder / "rank1", "rank1_loss/train")] == list(resumed.plain.loss)


@pytest.fixture(scope="module")
def resumed_recipe(tmp_path_factory):
    """The folder that the command ran in, and what it printed."""
    root = unpack(tmp_path_factory.mktemp("resumed_recipe"))
    return root, cli(*recipe_command(), cwd=root).ok().output


class TestRecipeRun:
    def test_it_resumes_without_finding_a_change(self, resumed_recipe):
        _, printed = resumed_recipe
        assert "has changed" not in printed

    def test_the_weights_and_the_hooks_state_load_exactly(self, resumed_recipe):
        root, _ = resumed_recipe
        now = torch.load(root / "first.pt", weights_only=True)
        then = torch.load(root / "recipe_at_stop.pt", weights_only=True)
        assert_identical(now["weights"], then["weights"])
        assert len(then["state"]["losses"]) == RECIPE_STOP
        assert now["state"] == then["state"]

    def test_it_ends_as_a_plain_loop_over_the_batches_of_the_uninterrupted_run(self, resumed_recipe):
        root, _ = resumed_recipe
        batches = json.loads((root / "batches.json").read_text())
        expected = run(tones.plain_loop, weights_in(root / "initial.pt"), batches, cwd=root).value
        assert_close(weights_in(root / "recipe/model.pt"), expected)

    def test_its_metrics_have_each_step_once(self, resumed_recipe):
        root, _ = resumed_recipe
        every_step = [1, 2, 3, 4, 5, 6, 7, 8]
        assert [row["step"] for row in metrics(root / "recipe", "train")] == every_step
        assert [row["step"] for row in metrics(root / "recipe", "val")] == [0, 4, 8]
        assert [step for step, _ in curve(root / "recipe/tensorboard", "loss/train")] == every_step

    def test_the_stored_checkpoint_is_averaged_with_the_new_one(self, resumed_recipe, stored):
        root, _ = resumed_recipe
        expected = mean_of(weights_in(stored / "recipe/model.pt.ep1"), weights_in(root / "recipe/model.pt.ep2"))
        assert_close(weights_in(root / "recipe/model.pt.avg2"), expected)

    def test_another_token_list_is_still_noticed(self, tmp_path):
        tokens = unpack(tmp_path) / "corpus/tokens.txt"
        tokens.write_text(tokens.read_text().replace("\na\nb\n", "\nb\na\n"))
        refused = cli(*recipe_command(), cwd=tmp_path)
        assert refused.statuses == [2]
        assert "token" in refused.output

    def test_export_makes_a_folder_that_funasr_loads(self, stored, tmp_path):
        export = tmp_path / "export"
        cli("export", stored / "recipe", export).ok()
        weights, tokens = run(tones.load_with_funasr, export).value
        assert_identical(weights, weights_in(stored / "recipe/model.pt.ep1"))
        assert tokens == tones.TOKENS
        assert (export / "am.mvn").read_text() == (stored / "corpus/am.mvn").read_text()

    def test_evaluate_decodes_with_it_as_funasr_does(self, stored, tmp_path):
        hypotheses = tmp_path / "hypotheses.jsonl"
        cli("evaluate", "recipe", "corpus/val.jsonl", "--hypotheses", hypotheses, cwd=stored).ok()
        expected = run(tones.decode_with_funasr, "recipe", "corpus/val.jsonl", cwd=stored).value
        assert any(expected)
        assert [row["hypothesis"] for row in json_lines(hypotheses)] == expected


def test_report_shows_the_checkpoints_and_settings_of_stored_runs(stored, tmp_path):
    page = tmp_path / "report.html"
    cli("report", stored / "recipe", stored / "stage3", "-o", page).ok()
    text = page.read_text(encoding="utf-8")
    assert "model.pt.ep2" in text  # which only the library run has
    assert "TransformerEncoder" in text
