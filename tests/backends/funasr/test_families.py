"""Every model family, from training to stock FunASR's decoding. `make test-matrix` runs the tests marked matrix."""

import importlib.util
import math
import shutil
from functools import cache
from importlib.metadata import version

import jiwer
import pytest
import torch

from ds_train.metrics.normalization import words
from tests.support import toy
from tests.support.family_assets import stock_chat_decode
from tests.support.marks import matrix
from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import cli, command_line, run
from tests.support.runs import (
    LEARNS,
    OWN_LAYERS,
    PLAIN_SGD,
    RECIPES,
    SLOW_START,
    assert_close,
    json_lines,
    ledger,
    metrics,
    recipe,
    stock_decode,
    weights,
    write_lines,
)

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
has_llm_asr = version("transformers").startswith("4.") and importlib.util.find_spec("whisper")
LLM_ASR = [
    pytest.mark.matrix,
    pytest.mark.skipif(not has_llm_asr, reason="LLM-ASR needs transformers 4 and openai-whisper"),
]
FAMILIES = [pytest.param(name, marks=LLM_ASR if name.startswith("llm_asr") else []) for name in NAMES]
VARIANTS = """
    bicif_paraformer branchformer contextual_paraformer e_branchformer e_paraformer fun_asr_nano_lora paraformer_lora
    paraformer_streaming seaco_paraformer transformer
""".split()


def takes_chats(name):
    return "nano" in name or name == "llm_asr2"


def family_recipe(corpus, output, name, *overrides):
    sets = {"train": "train_chat.jsonl", "val": "val_chat.jsonl"} if takes_chats(name) else {}
    if "nano" in name or "llm" in name:
        overrides = ("++max_length=6", "++max_new_tokens=6", *overrides)
    if name.startswith("llm_asr"):
        overrides = ("++dataset_conf.batch_size=6", *overrides)
        overrides = ("++trust_remote_code=true", f"++remote_code={RECIPES / 'stand_in_encoder.py'}", *overrides)
    return recipe(corpus, output, *overrides, name=name, **sets)


def learning_options(families, name):
    """Settings under which the family's loss falls clearly within three short epochs."""
    options = [*SLOW_START]
    learns_slowly = ("sensevoice", "nano", "lora", "llm", "transformer", "branchformer", "e_paraformer")
    if any(part in name for part in learns_slowly):
        options.append("++optim_conf.lr=0.01")
    if name in ("fun_asr_nano_lora", "llm_asr", "llm_asr2"):  # the LLM's head is frozen
        options.append(f"++llm_conf.init_param_path={families}/sharp_llm")
    if name == "llm_asr2":  # its adaptor alone has to steer a random LLM, and needs more steps for that
        options.append("++dataset_conf.batch_size=2")
    if name == "fun_asr_nano_lora":
        options.append("++llm_conf.lora_conf.target_modules=[q_proj,v_proj,o_proj,down_proj]")
    return options


def decoding_options(name):
    if "kws" in name:
        streaming = {"chunk_size": [4, 8, 4], "encoder_chunk_look_back": 0, "decoder_chunk_look_back": 0}
        return {"keywords": "12", **(streaming if "streaming" in name else {})}
    return {"trust_remote_code": name.startswith("llm_asr")}


@pytest.mark.learns
@pytest.mark.parametrize("name", [matrix(*case.values) if case.values[0] in VARIANTS else case for case in FAMILIES])
def test_each_family_trains_ranks_averages_and_decodes_in_stock_funasr(tmp_path, families, name):
    transcribes, output = "kws" not in name, tmp_path / "out"
    options = (f"++train_conf.decode={transcribes}", "++train_conf.decode_batch_size=4", "++frontend_conf.dither=0")
    learning = (*learning_options(families, name), "++train_conf.max_epoch=3")
    finished = cli(*family_recipe(families, output, name, *options, *learning)).ok()
    assert "is not a setting" not in finished.output
    rows, book = metrics(output, "val"), ledger(output)
    assert [row["utterances"] for row in rows] == [11] * 3
    losses = [row["loss_avg_slice"] for row in metrics(output, "train")]
    assert losses[-1] < losses[0]
    earlier = rows[0]["loss"]
    if name == "seaco_paraformer":  # its hotword branch, over a random backbone, levels off within the first epoch
        still = ("++optim_conf.lr=0.0", "++train_conf.max_epoch=1")
        cli(*family_recipe(families, tmp_path / "untrained", name, *options, *still)).ok()
        earlier = metrics(tmp_path / "untrained", "val")[0]["loss"]
    assert rows[-1]["loss"] < earlier
    has_acc = not any(part in name for part in ("kws", "seaco", "sensevoice"))
    assert book["ranked_by"] == ("acc" if has_acc else "loss")
    ranked = sorted(rows, key=lambda row: (-row["acc"] if has_acc else row["loss"], -row["step"]))
    first, second = (weights(output / f"model.pt.ep{row['epoch']}") for row in ranked[:2])
    assert_close(output / "model.pt.best", first)
    mean = {key: (x + second[key]) / 2 if x.is_floating_point() else x for key, x in first.items()}
    assert_close(output / "model.pt.avg2", mean, 1e-6)

    moved = shutil.move(output, tmp_path / "moved")
    lines = json_lines(families / "val.jsonl")
    sources, size = [line["source"] for line in lines], 1 if "stream" in name or "llm" in name or not transcribes else 4
    if takes_chats(name):
        sources = [line["messages"] for line in json_lines(families / "val_chat.jsonl")]
    options = decoding_options(name) | {"model": str(moved), "output_dir": str(tmp_path / "decoded")}
    texts, loaded = run(stock_chat_decode if "nano" in name else stock_decode, sources, size, **options).value
    saved = weights(tmp_path / "moved/model.pt")
    assert_close({key: loaded[key] for key in saved}, saved)
    assert len(texts) == 11
    if transcribes:
        theirs = 100 * jiwer.cer([line["target"] for line in lines], ["".join(words(text)) for text in texts])
        assert rows[-1]["cer"] == pytest.approx(theirs)


def short_run(families, output, name, *overrides, utterances=10, batch_size=2):
    """Return a command for one epoch of plain SGD on a few utterances, with two batches to validate."""
    lines = json_lines(families / ("val_chat.jsonl" if takes_chats(name) else "val.jsonl"))
    train = write_lines(output.with_suffix(".train.jsonl"), lines[:utterances])
    val = write_lines(output.with_suffix(".val.jsonl"), lines[: 2 * batch_size])
    settings = (
        f"++train_data_set_list={train}",
        f"++valid_data_set_list={val}",
        f"++dataset_conf={{batch_type:example,batch_size:{batch_size}}}",
        "++train_conf={max_epoch:1,avg_nbest_model:0}",
        "++optim_conf.lr=0.015",
    )
    return family_recipe(families, output, name, *PLAIN_SGD, *settings, *overrides)


def learnt_weights(output):
    """Return a run's weights without BatchNorm's statistics, which depend on the number of ranks."""
    return {key: x for key, x in weights(output / "model.pt").items() if "running_" not in key and "tracked" not in key}


@pytest.fixture(scope="module")
def untrained(tmp_path_factory, families):
    """A function that returns the output folder of a family's run that has kept its initial weights."""

    @cache
    def folder_of(name):
        output = tmp_path_factory.mktemp(name) / "out"
        still = ("++optim_conf.lr=0.0", "++train_conf.avg_nbest_model=1", "++frontend_conf.dither=0")
        assert "skipped" not in cli(*short_run(families, output, name, *still, utterances=1, batch_size=1)).ok().output
        return output

    return folder_of


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_takes_a_batch_of_one_and_activation_checkpointing_changes_nothing(tmp_path, families, name):
    def command(is_on):
        setting = f"++train_conf.activation_checkpointing={is_on}"
        return short_run(families, tmp_path / str(is_on), name, setting, utterances=2, batch_size=1)

    cli_all(command(True), command(False))
    assert metrics(tmp_path / "True", "train")[0]["step"] == 2
    assert_close(tmp_path / "True/model.pt", tmp_path / "False/model.pt", 1e-7)


@pytest.mark.matrix
@pytest.mark.parametrize("name", [case for case in FAMILIES if "kws" not in case.values[0]])
def test_each_family_transcribes_a_file_as_it_does_a_corpus(tmp_path, families, untrained, name):
    line = json_lines(families / "val.jsonl")[0]
    manifest = write_lines(tmp_path / "one.jsonl", [line])
    printed, _ = cli_all(
        ("transcribe", untrained(name), line["source"], "--trust-remote-code"),
        ("evaluate", untrained(name), manifest, "--trust-remote-code", "--hypotheses", tmp_path / "heard"),
    )
    text = printed.split(f"{line['source']}\t")[1].partition("\n")[0]  # log lines may follow the file's line
    assert words(text) == words(json_lines(tmp_path / "heard")[0]["hypothesis"])


def test_a_keyword_spotter_says_why_it_has_no_error_rate(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path, "++train_conf.decode=true", name="fsmn_kws")).refused(
        "FsmnKWS", "does not transcribe"
    )


def make_cif_steady():
    """Nudge CIF's weights so that the last token always fires.

    They sum to exactly the target's length, so one bit would decide, and stages that round differently would disagree.
    """
    from funasr.models.bicif_paraformer import cif_predictor as bicif
    from funasr.models.paraformer import cif_predictor as plain

    def nudged(cif):
        return lambda hidden, alphas, threshold: cif(hidden, alphas * 1.0001, threshold)

    plain.cif, plain.cif_v1, bicif.cif = nudged(plain.cif), nudged(plain.cif_v1), nudged(bicif.cif)
    align = plain.CifPredictorV2.gen_frame_alignments
    plain.CifPredictorV2.gen_frame_alignments = lambda self, alphas, *rest: align(self, alphas * 1.0001, *rest)


def with_steady_cif(*arguments):
    make_cif_steady()
    command_line(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_learns_the_same_weights_at_stages_2_and_3_and_trains_in_bf16(tmp_path, families, name):
    """Two ranks are compared with one that accumulates. In the last of the three steps, one rank has no batch."""
    on_two_ranks = {
        "stage2": ("--deepspeed_config", toy.zero_json(tmp_path, 2)),
        "bf16": ("++train_conf.use_bf16=true", "--deepspeed_config=zero2"),
        "stage3": ("--deepspeed_config", toy.zero_json(tmp_path, 3)),
    }
    run(with_steady_cif, *short_run(families, tmp_path / "one", name, "++train_conf.accum_grad=2")).ok()
    commands = [short_run(families, tmp_path / label, name, *options) for label, options in on_two_ranks.items()]
    cli_all(*commands, prepare=make_cif_steady, ranks=2)

    for label in ("one", *on_two_ranks):
        assert "skipped" not in (tmp_path / label / "train.log").read_text()
    for label in ("stage2", "stage3"):
        assert_close(learnt_weights(tmp_path / label), learnt_weights(tmp_path / "one"), 1e-5)
    in_fp32, in_bf16 = (metrics(tmp_path / label, "train")[-1] for label in ("one", "bf16"))
    assert in_fp32["step"] == 3
    assert in_bf16["loss_avg_slice"] == pytest.approx(in_fp32["loss_avg_slice"], rel=0.05)


def use_fp32_without_dropout():
    """Leave `fast` only its rounding to differ by. It draws other dropout masks, and may choose bf16."""
    from ds_train.engine import runtime

    runtime.has_fast_bf16 = lambda: False
    make_dropout = torch.nn.Dropout.__init__
    torch.nn.Dropout.__init__ = lambda self, *_, **__: make_dropout(self, 0.0)
    make_cif_steady()


def in_fp32_without_dropout(*arguments):
    use_fp32_without_dropout()
    command_line(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_learns_the_same_weights_with_fast_layers(tmp_path, families, untrained, name):
    def flat_weights(output):
        return torch.cat([x.flatten() for x in learnt_weights(output).values()])

    plain = short_run(families, tmp_path / "plain", name, OWN_LAYERS)
    fast = short_run(families, tmp_path / "fast", name, "++train_conf.fast=true")
    assert "skipped" not in "".join(cli_all(plain, fast, prepare=use_fp32_without_dropout))
    start = flat_weights(untrained(name))
    plain_update = flat_weights(tmp_path / "plain") - start
    fast_update = flat_weights(tmp_path / "fast") - start
    assert plain_update.abs().max() > 1e-3, "the weights have to move, or any gradient would do"
    assert (fast_update - plain_update).norm() < 1e-3 * plain_update.norm()


TAKES_EMPTY_TARGETS = {
    "conformer": True,
    "paraformer": True,
    "paraformer_aishell": False,
    "sensevoice": True,
    "fsmn_kws": True,
    "seaco_paraformer": False,
    "contextual_paraformer": True,
    "bicif_paraformer": True,
}


@pytest.fixture(scope="module")
def runs_with_an_empty_target(tmp_path_factory, families):
    """For each of those families, the folder and the result of a run on three utterances. The third has no text."""
    root = tmp_path_factory.mktemp("empty")
    lines = json_lines(families / "train.jsonl")[:3]
    train = write_lines(root / "train.jsonl", [*lines[:2], lines[2] | {"target": "", "target_len": 0}])
    val = write_lines(root / "val.jsonl", lines[:1])
    alone = ("++dataset_conf.batch_size=1", "++train_conf={max_epoch:1,log_interval:1,avg_nbest_model:0}")
    names = list(TAKES_EMPTY_TARGETS)
    results = cli_each(*(recipe(families, root / name, *alone, name=name, train=train, val=val) for name in names))
    return {name: (root / name, finished) for name, finished in zip(names, results, strict=True)}


@pytest.mark.parametrize("name", TAKES_EMPTY_TARGETS)
def test_empty_targets_are_trained_on_or_listed(runs_with_an_empty_target, name):
    output, finished = runs_with_an_empty_target[name]
    finished.ok()
    listed = json_lines(output / "bad_data.jsonl") if (output / "bad_data.jsonl").exists() else []
    trained = [row for row in metrics(output, "train") if row["loss"] is not None and math.isfinite(row["loss"])]
    assert (len(trained), [row["line"] for row in listed]) == ((3, []) if TAKES_EMPTY_TARGETS[name] else (2, [3]))
    assert all(tensor.isfinite().all() for tensor in weights(output / "model.pt").values())


def test_stochastic_depth_is_exact_at_stage_2_and_refused_at_stage_3(tmp_path, corpus):
    def command(label, override):
        depth = "++encoder_conf={stochastic_depth_rate:0.5,use_cnn_module:false}"
        return short_run(corpus, tmp_path / label, "conformer", depth, override, utterances=7, batch_size=1)

    cli(*command("one", "++train_conf.accum_grad=2")).ok()
    two, three = cli_each(
        command("two", "--deepspeed_config=zero2"), command("three", "--deepspeed_config=zero3"), ranks=2
    )
    two.ok()
    assert_close(tmp_path / "two/model.pt", tmp_path / "one/model.pt", 1e-5)
    three.refused("stochastic_depth_rate=0.5", "Use stage 2")


@pytest.mark.learns
@pytest.mark.parametrize(
    ("name", "stage"), [matrix("paraformer_aishell", 0), ("conformer", 1), matrix("paraformer", 3)]
)
def test_a_json_with_bf16_weights_and_huge_buckets_trains(tmp_path, corpus, name, stage):
    config = tmp_path / "zero.json"
    zero = f'"stage": {stage}, "overlap_comm": true, "reduce_bucket_size": 5e8, "allgather_bucket_size": 5e8'
    config.write_text(f'{{"bf16": {{"enabled": true}}, "zero_optimization": {{{zero}}}}}')
    learning = LEARNS if name == "conformer" else (*SLOW_START, "++optim_conf.lr=0.008")
    arguments = recipe(corpus, tmp_path / "out", *learning, name=name)
    finished = cli(*arguments, "--deepspeed_config", config, ranks=2).ok()
    first, last = metrics(tmp_path / "out", "val")
    assert last["loss"] < first["loss"]
    assert "cannot run on bf16 weights" not in finished.output


@pytest.mark.learns
def test_nano_trains_with_a_bf16_llm(tmp_path, families):
    name = "fun_asr_nano_lora"
    options = (*learning_options(families, name), "++optim_conf.lr=0.03", "++llm_conf.llm_dtype=bf16")
    cli(*family_recipe(families, tmp_path, name, *options, "--deepspeed_config=zero2"), ranks=2).ok()
    first, last = metrics(tmp_path, "val")
    assert last["loss"] < first["loss"]


def ctc_under_bf16(corpus):
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.recipe import load_recipe
    from ds_train.model.passes import applied

    built = FunasrModel(load_recipe(str(RECIPES), "conformer", []))
    ctc = built.module.ctc
    hidden = torch.randn(1, 200, 32).bfloat16()
    text = torch.tensor([[3, 4, 5]])
    with applied(built.module, built.passes, torch.device("cpu")), torch.autocast("cpu", torch.bfloat16):
        loss = ctc(hidden, torch.tensor([200]), text, torch.tensor([3]))
        logits = ctc.ctc_lo(hidden)
    exact = torch.nn.functional.ctc_loss(
        logits.double().log_softmax(2).transpose(0, 1), text, [200], [3], reduction="sum"
    )
    return loss.item(), exact.item()


def test_ctc_under_bf16_is_computed_in_fp32(corpus):
    loss, exact = run(ctc_under_bf16, corpus).value
    assert loss == pytest.approx(exact, rel=1e-5)
