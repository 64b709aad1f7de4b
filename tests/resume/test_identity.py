"""A run knows what it is: what a second command in the same output folder may change, and what it may not."""

import json
import shutil
from functools import partial

import pytest
import soundfile
import torch

from ds_train.checkpoint.ledger import SettingsRecord
from ds_train.resume.contradictions import require_nothing_left_to_apply
from tests.promises import tones
from tests.support import tiny_whisper, toy
from tests.support.marks import matrix
from tests.support.processes import Running, cli, command_line, run
from tests.support.runs import assert_close, hook, json_lines, ledger, snapshot, weights, write_lines

TUNE = (*tones.RECIPE, "++init_param=initial.pt", "++output_dir=exp", "++train_conf.decode=true")
LONGER = "++train_conf.max_epoch=3"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a corpus, two files of starting weights, and a finished run from the first in exp/."""
    root = tmp_path_factory.mktemp("identity")
    tones.write_corpus(root)
    run(tones.write_initial_weights, "initial.pt", cwd=root).ok()
    other = weights(root / "initial.pt")
    other["ctc.ctc_lo.bias"][3] += 0.5
    torch.save(other, root / "other.pt")
    cli(*TUNE, cwd=root).ok()
    return root


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "root")


def reorder(manifest):
    write_lines(manifest, json_lines(manifest)[::-1])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["++init_param=other.pt"], ["other.pt has other weights", "new output_dir"]),
        (["++init_param=other.pt", LONGER], ["other.pt has other weights"]),
        (["++init_param=mistyped.pt", LONGER], ["mistyped.pt is not found"]),
        matrix(["++excludes=[ctc]", LONGER], ["now gives other weights"]),
        (["++frontend_conf.frame_shift=20", LONGER], ["frame_shift was 10 and is now 20"]),
        matrix(["++frontend_conf.cmvn_file=null", LONGER], ["cmvn_file was corpus/am.mvn and is now not set"]),
        matrix(["++train_conf.resume=other.pt", LONGER], ["did not begin at train_conf.resume=other.pt"]),
        (["++optim_conf.lr=0.02"], ["no steps left", "optim_conf.lr was 0.01 and is now 0.02"]),
        (["++train_data_set_list=corpus/val.jsonl"], ["no steps left", "the training data"]),
        matrix(["++init_param=null"], ["no steps left", "names no weights"]),
        matrix(["++model_conf.ctc_weight=0.5", "++seed=4"], ["ctc_weight was 0.3", "seed was 3"]),
        matrix(["--deepspeed_config=adam.json"], ["deepspeed_json.optimizer.type was not set and is now Adam"]),
    ],
)
def test_a_command_for_another_run_is_refused_and_changes_nothing(warm, root, overrides, words):
    (root / "adam.json").write_text(json.dumps({"optimizer": {"type": "Adam"}}))
    before = snapshot(root / "exp")
    warm.cli(*TUNE, *overrides, cwd=root).refused(*words)
    assert snapshot(root / "exp") == before


def test_check_foresees_the_refusal(warm, root):
    warm.cli("check", *TUNE, "++init_param=other.pt", cwd=root).refused("other.pt has other weights")
    warm.cli("check", *TUNE, "++optim_conf.lr=0.5", cwd=root).refused("no steps left")


def test_the_cmvn_may_be_computed_again_but_not_replaced(warm, root):
    cmvn = root / "corpus/am.mvn"
    cmvn.write_text(cmvn.read_text().replace("-20 ", "-20.01 "))
    assert "already finished" in warm.cli(*TUNE, cwd=root).ok().output
    cmvn.write_text(cmvn.read_text().replace("-20.01 ", "-5 "))
    warm.cli(*TUNE, LONGER, cwd=root).refused("other statistics")


def test_other_audio_under_the_same_texts_is_other_data(warm, root):
    for path in (root / "corpus").glob("train_*.wav"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples[::-1], rate)
    warm.cli(*TUNE, cwd=root).refused("the training data")


@pytest.mark.matrix
def test_a_second_set_that_has_changed_is_scored_again_from_the_start(warm, root):
    def sets(second):
        return f"++valid_data_set_list={{valid:corpus/val.jsonl,general:corpus/{second}.jsonl}}"

    warm.cli(*TUNE, sets("train"), cwd=root).ok()
    warm.cli(*TUNE, sets("val"), LONGER, cwd=root).ok()
    state = ledger(root / "exp")
    for scores in (state["start_scores"], *(entry["scores"] for entry in state["checkpoints"])):
        assert scores["general"] == pytest.approx(scores["valid"])


@pytest.mark.matrix
def test_a_finished_blend_needs_its_start_no_longer(warm, root):
    blend = (*TUNE, "++valid_data_set_list=[corpus/val.jsonl,corpus/train.jsonl]", "++train_conf.max_forgetting=100")
    warm.cli(*blend, cwd=root).ok()
    (root / "initial.pt").unlink()
    assert "already finished" in warm.cli(*blend, cwd=root).ok().output
    warm.cli(*blend, LONGER, cwd=root).refused("needs the starting weights")


@pytest.mark.matrix
def test_a_worse_run_stays_worse_when_its_start_cannot_be_scored_again(warm, root):
    harmful = (*TUNE, "++output_dir=worse", "++optim_conf.lr=10")
    warm.cli(*harmful, cwd=root).ok()
    (root / "initial.pt").unlink()
    warm.cli(*harmful, "++valid_data_set_list=corpus/train.jsonl", cwd=root).ok()
    warm.cli("export", "worse", "shipped", cwd=root).refused("tuning made the model worse")


def test_the_same_run_in_other_words_is_already_finished(warm, root):
    for name in ("train", "val"):
        reorder(root / f"corpus/{name}.jsonl")
    shutil.copy(root / "corpus/am.mvn", root / "moved.mvn")
    spelt_out = ["++optim_conf.lr=1e-2", "++dataset_conf.shuffle=true", "++frontend_conf.cmvn_file=moved.mvn"]
    free = ["++train_conf.log_interval=7", "++notes=again", "--deepspeed_config=zero1"]
    before = snapshot(root / "exp")
    output = warm.cli(*TUNE, *spelt_out, *free, cwd=root).ok().output
    assert "already finished" in output
    assert "has changed" not in output
    assert snapshot(root / "exp") == before


def test_the_starting_weights_may_move_be_deleted_or_be_the_runs_own(warm, root):
    torch.save({f"module.{name}": value for name, value in weights(root / "initial.pt").items()}, root / "moved.pt")
    assert "already finished" in warm.cli(*TUNE, "++init_param=moved.pt", cwd=root).ok().output
    for name in ("initial.pt", "moved.pt"):
        (root / name).unlink()
    warm.cli(*TUNE, "++init_param=moved.pt", LONGER, cwd=root).ok()
    warm.cli(*TUNE, "++init_param=exp/model.pt", "++train_conf.max_epoch=4", "++optim_conf.lr=0.02", cwd=root).ok()
    state = ledger(root / "exp")
    assert [entry["step"] for entry in state["checkpoints"]] == [4, 8, 12, 16]
    assert state["settings"]["start"]["name"] == "initial.pt"


def test_a_default_that_has_changed_is_not_the_users_change(tmp_path):
    then = SettingsRecord(values={"optim_conf.lr": "0.1", "seed": "1"}, given=("seed",))
    now = SettingsRecord(values={"optim_conf.lr": "0.2", "seed": "1"}, given=("seed",))
    assert require_nothing_left_to_apply(then, now, tmp_path) is None
    with pytest.raises(Exception, match=r"optim_conf\.lr was 0\.1 and is now 0\.2"):
        require_nothing_left_to_apply(then, now.model_copy(update={"given": ("optim_conf.lr",)}), tmp_path)


def test_the_library_refuses_a_corrected_rate_on_a_finished_run(warm, tmp_path):
    def train(lr):
        return warm.run(toy.train, tmp_path, toy.batches(2), optimizer=partial(torch.optim.SGD, lr=lr))

    train(0.1).ok()
    assert "the optimizer's lr was 0.1 and is now 0.2" in train(0.2).output


def test_another_subset_to_decode_starts_the_ranking_again(warm, root):
    output = warm.cli(*TUNE, LONGER, "++train_conf.decode_max_utterances=2", cwd=root).ok().output
    assert "ranking and early stopping begin anew" in output
    assert [entry["name"] for entry in ledger(root / "exp")["checkpoints"]] == ["model.pt.ep3"]
    assert (root / "exp/model.pt.ep1").exists()
    assert "cer" in ledger(root / "exp")["start_scores"]["valid"]


@pytest.mark.parametrize("ranks", [1, matrix(2)])
def test_a_finished_run_is_ranked_on_another_validation_set_as_if_it_had_always_had_that(warm, root, ranks):
    other_set = "++valid_data_set_list=corpus/train.jsonl"
    warm.cli(*TUNE, other_set, cwd=root, ranks=ranks).ok()
    warm.cli(*TUNE, other_set, "++output_dir=fresh", cwd=root).ok()

    def scores(folder):
        state = ledger(root / folder)
        entries = [*state["checkpoints"], state["average"], {"scores": state["start_scores"]}]
        return [entry["scores"]["valid"][stat] for entry in entries for stat in ("loss", "cer")]

    assert scores("exp") == pytest.approx(scores("fresh"), rel=1e-5)
    assert_close(root / "exp/model.pt.best", root / "fresh/model.pt.best")
    again = warm.cli(*TUNE, other_set, cwd=root).ok().output
    assert "already finished" in again
    assert "has changed" not in again


def test_a_finished_run_that_never_decoded_can_be_ranked_by_cer(warm, root):
    plain = (*TUNE, "++output_dir=plain", "++train_conf.decode=false")
    warm.cli(*plain, cwd=root).ok()
    warm.cli(*plain, "++train_conf.avg_keep_nbest_models_type=cer", cwd=root).ok()
    assert ledger(root / "plain")["ranked_by"] == "cer"
    assert ledger(root / "plain")["checkpoints"] == ledger(root / "exp")["checkpoints"]


def test_a_run_that_made_the_model_worse_recommends_the_base_and_is_not_exported(warm, root):
    harmful = ("++output_dir=worse", "++init_param=exp/model.pt", "++optim_conf.lr=10")
    output = cli(*TUNE, *harmful, cwd=root, env={"DS_TRAIN_TEST_REPORT": "1"}).ok().output
    assert "keep the base model (exp/model.pt): tuning made the model worse" in output
    assert "use worse/" not in output
    assert "Keep the base model" in (root / "worse/report.html").read_text()
    assert "the base model" in warm.cli("status", "worse", cwd=root).ok().output

    warm.cli("export", "worse", "shipped", cwd=root).refused("tuning made the model worse", "--checkpoint")
    assert not (root / "shipped").exists()
    warm.cli("export", "worse", "shipped", "--checkpoint", "model.pt.ep1", cwd=root).ok()
    assert_close(root / "shipped/model.pt", root / "worse/model.pt.ep1")

    before = snapshot(root / "shipped")
    warm.cli(*TUNE, "++output_dir=shipped", cwd=root).refused("an export")
    warm.cli("export", "exp", "shipped/inner", cwd=root).refused("an export")
    assert snapshot(root / "shipped") == before


def test_averaging_beside_an_extended_run_leaves_no_record_of_other_weights(warm, root):
    one = (*TUNE, "++output_dir=one", "++train_conf.avg_nbest_model=1")
    warm.cli(*one, "++train_conf.max_epoch=1", cwd=root).ok()
    warm.cli(*one, "++optim_conf.lr=10", cwd=root).ok()
    assert ledger(root / "one")["average"]["sources"] == ["model.pt.ep1"]

    running = Running(command_line, *one, LONGER, hook("PauseAt", step=8), cwd=root)
    running.wait_for("paused")
    warm.cli("average", "one", "--by", "last", cwd=root).ok()
    running.finish(until=lambda _: True)
    assert_close(root / "one/model.pt.avg1", root / "one/model.pt.ep2")
    assert ledger(root / "one")["average"] is None


@pytest.fixture(scope="module")
def tuned_whisper(tmp_path_factory, whisper, corpus):
    """A folder with a base model, and a finished run from it. Its second epoch is spoilt, so the first is the best."""
    root = tmp_path_factory.mktemp("identity_whisper")
    shutil.copytree(whisper, root / "base")
    small = ("++train_conf.decode_max_utterances=2", tiny_whisper.WITHOUT_DECODING, "++dataset_conf.batch_size=20")
    command = tiny_whisper.tune("base", corpus, "exp", *small, *tiny_whisper.PLAIN_SGD)
    cli(*command, cwd=root).ok()
    command = (*command, "++train_conf.max_epoch=2", "++optim_conf.lr=30")
    cli(*command, cwd=root).ok()
    return root, command


@pytest.mark.parametrize(
    ("override", "words"),
    [("++language=de", "language was en and is now de"), matrix("++task=translate", "task was transcribe")],
)
def test_whisper_keeps_its_language_and_task(warm, tuned_whisper, override, words):
    root, command = tuned_whisper
    warm.cli(*command, override, LONGER, cwd=root).refused(words, "new output_dir")


def test_whisper_resumes_from_no_other_base_and_needs_its_own_no_longer(warm, tuned_whisper, tmp_path):
    root = shutil.copytree(tuned_whisper[0], tmp_path / "root")
    command = tuned_whisper[1]
    shutil.copytree(root / "exp", root / "second")
    warm.cli(*command, "++model=second", cwd=root).refused("second has other weights")
    shutil.rmtree(root / "base")
    warm.cli(*command, "++language=English", LONGER, cwd=root).ok()
    assert ledger(root / "exp")["checkpoints"][-1]["step"] == 6


def test_a_finished_whisper_folder_loads_as_the_recommended_checkpoint(tuned_whisper):
    root, _ = tuned_whisper
    assert_close(root / "exp/model.pt.best", root / "exp/model.pt.ep1")
    assert_close(run(tiny_whisper.state_dict, root / "exp").value, root / "exp/model.pt.ep1")


@pytest.mark.matrix
def test_that_copy_follows_when_the_average_that_it_held_is_replaced(warm, tuned_whisper, tmp_path):
    root = shutil.copytree(tuned_whisper[0], tmp_path / "root")
    warm.cli(*tuned_whisper[1], "++train_conf.avg_nbest_model=1", cwd=root).ok()
    state = ledger(root / "exp")
    state["library_copy"] = {"name": "model.pt.avg1", "version": "an average that was the best"}
    (root / "exp/ledger.json").write_text(json.dumps(state))
    shutil.copy(root / "base/model.safetensors", root / "exp")
    warm.cli("average", "exp", "--by", "last", cwd=root).ok()
    assert_close(run(tiny_whisper.state_dict, root / "exp").value, root / "exp/model.pt.ep1")


def test_a_reordered_token_list_keeps_each_tokens_row(warm, root):
    order = [0, 1, 2, 5, 3, 4, 6]
    (root / "reordered.txt").write_text("".join(f"{tones.TOKENS[row]}\n" for row in order))
    lists = ("++tokenizer_conf.token_list=reordered.txt", "++init_token_list=corpus/tokens.txt")
    warm.cli(*TUNE, *lists, "++output_dir=new", "++optim_conf.lr=0", "++train_conf.max_epoch=1", cwd=root).ok()
    old, new = weights(root / "initial.pt"), weights(root / "new/model.pt")
    for name in ("ctc.ctc_lo.weight", "decoder.embed.0.weight", "decoder.output_layer.bias"):
        assert torch.equal(new[name], old[name][order])


def test_cer_ranks_whisper_on_thai(warm, tmp_path, whisper, corpus):
    thai = str.maketrans("12345", "กขคงจ")
    rows = [row | {"target": row["target"].translate(thai)} for row in json_lines(corpus / "val.jsonl")[:3]]
    write_lines(tmp_path / "thai.jsonl", rows)
    warm.cli(*tiny_whisper.tune(whisper, tmp_path, tmp_path / "exp", train="thai.jsonl", val="thai.jsonl")).ok()
    assert ledger(tmp_path / "exp")["ranked_by"] == "cer"
