"""Every model family, from training to stock FunASR's decoding. `make test-matrix` runs the tests marked matrix."""

import importlib.util
import math
import shutil
from importlib.metadata import version

import jiwer
import pytest
import torch

from ds_train.speech.scoring.error_rates import words
from tests.support import toy
from tests.support.family_assets import stock_chat_decode
from tests.support.processes import cli, command_line, run
from tests.support.runs import (
    LEARNS,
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


def family_recipe(corpus, output, name, *overrides):
    is_chat = "nano" in name or name == "llm_asr2"
    sets = {"train": "train_chat.jsonl", "val": "val_chat.jsonl"} if is_chat else {}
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
@pytest.mark.parametrize("name", FAMILIES)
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
    if name == "llm_asr2" or "nano" in name:
        sources = [line["messages"] for line in json_lines(families / "val_chat.jsonl")]
    options = decoding_options(name) | {"model": str(moved), "output_dir": str(tmp_path / "decoded")}
    texts, loaded = run(stock_chat_decode if "nano" in name else stock_decode, sources, size, **options).value
    saved = weights(tmp_path / "moved/model.pt")
    assert_close({key: loaded[key] for key in saved}, saved)
    assert len(texts) == 11
    if transcribes:
        theirs = 100 * jiwer.cer([line["target"] for line in lines], ["".join(words(text)) for text in texts])
        assert rows[-1]["cer"] == pytest.approx(theirs)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_takes_a_batch_of_one_and_activation_checkpointing_changes_nothing(tmp_path, families, name):
    manifest = write_lines(
        tmp_path / "few.jsonl",
        json_lines(families / ("val_chat.jsonl" if "nano" in name or name == "llm_asr2" else "val.jsonl"))[:2],
    )
    few = (
        f"++train_data_set_list={manifest}",
        f"++valid_data_set_list={manifest}",
        "++dataset_conf.batch_size=1",
        "++train_conf.max_epoch=1",
        "++train_conf.avg_nbest_model=0",
    )
    for is_on in (False, True):
        cli(
            *family_recipe(
                families,
                tmp_path / str(is_on),
                name,
                *PLAIN_SGD,
                *few,
                f"++train_conf.activation_checkpointing={is_on}",
            )
        ).ok()
    assert metrics(tmp_path / "True", "train")[0]["step"] == 2
    assert_close(tmp_path / "True/model.pt", tmp_path / "False/model.pt", 1e-7)


@pytest.mark.matrix
@pytest.mark.parametrize("name", [case for case in FAMILIES if "kws" not in case.values[0]])
def test_each_family_transcribes_a_file_as_it_does_a_corpus(tmp_path, families, name):
    options = ("++train_conf.max_steps=1", "++train_conf.avg_nbest_model=1", "++frontend_conf.dither=0")
    cli(*family_recipe(families, tmp_path / "out", name, *options)).ok()
    line = json_lines(families / "val.jsonl")[0]
    manifest = write_lines(tmp_path / "one.jsonl", [line])
    cli("evaluate", tmp_path / "out", manifest, "--trust-remote-code", "--hypotheses", tmp_path / "heard").ok()
    printed = cli("transcribe", tmp_path / "out", line["source"], "--trust-remote-code").ok().output
    assert words(printed.split(f"{line['source']}\t")[1]) == words(json_lines(tmp_path / "heard")[0]["hypothesis"])


def test_a_keyword_spotter_says_why_it_has_no_error_rate(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path, "++train_conf.decode=true", name="fsmn_kws")).refused(
        "FsmnKWS", "does not transcribe"
    )


def with_steady_cif(*arguments):
    """CIF's weights sum to exactly the target's length, so one bit decides whether the last token fires.

    A nudge makes it always fire. Without that, stages that round differently could not be compared.
    """
    from funasr.models.bicif_paraformer import cif_predictor as bicif
    from funasr.models.paraformer import cif_predictor as plain

    def nudged(cif):
        return lambda hidden, alphas, threshold: cif(hidden, alphas * 1.0001, threshold)

    plain.cif, plain.cif_v1, bicif.cif = nudged(plain.cif), nudged(plain.cif_v1), nudged(bicif.cif)
    align = plain.CifPredictorV2.gen_frame_alignments
    plain.CifPredictorV2.gen_frame_alignments = lambda self, alphas, *rest: align(self, alphas * 1.0001, *rest)
    command_line(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_one_answer_on_two_ranks_at_stages_2_and_3_and_trains_in_bf16(tmp_path, families, name):
    def train(label, *overrides, ranks=2):
        once = ("++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0")
        run(
            with_steady_cif,
            *family_recipe(families, tmp_path / label, name, *PLAIN_SGD, *once, *overrides),
            ranks=ranks,
        ).ok()
        assert "skipped" not in (tmp_path / label / "train.log").read_text()
        saved = weights(tmp_path / label / "model.pt")
        learnt = {key: x for key, x in saved.items() if "running_" not in key and "tracked" not in key}
        return learnt, metrics(tmp_path / label, "train")[-1]["loss_avg_slice"]

    expected, loss = train("one", "++train_conf.accum_grad=2", ranks=1)
    for stage in (2, 3):
        assert_close(train(f"stage{stage}", "--deepspeed_config", toy.zero_json(tmp_path, stage))[0], expected, 1e-5)
    assert train("bf16", "++train_conf.use_bf16=true", "--deepspeed_config=zero2")[1] == pytest.approx(loss, rel=0.05)


def in_fp32_without_dropout(*arguments):
    """`fast` draws other dropout masks, and may choose bf16. Without those, only its rounding differs."""
    from ds_train.engine import runtime

    runtime.has_fast_bf16 = lambda: False
    make_dropout = torch.nn.Dropout.__init__
    torch.nn.Dropout.__init__ = lambda self, *_, **__: make_dropout(self, 0.0)
    with_steady_cif(*arguments)


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_learns_the_same_weights_with_fast_layers(tmp_path, families, name):
    def train(label, *overrides):
        once = ("++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0")
        arguments = family_recipe(families, tmp_path / label, name, *PLAIN_SGD, *once, *overrides)
        output = run(in_fp32_without_dropout, *arguments).ok().output
        assert "skipped" not in output
        saved = weights(tmp_path / label / "model.pt")
        learnt = [x.flatten() for key, x in saved.items() if "running_" not in key and "tracked" not in key]
        return torch.cat(learnt)

    start = train("start", "++optim_conf.lr=0.0")
    plain_update = train("plain") - start
    fast_update = train("fast", "++train_conf.fast=true") - start
    assert plain_update.abs().max() > 1e-3, "the weights have to move, or any gradient would do"
    assert (fast_update - plain_update).norm() < 1e-3 * plain_update.norm()


@pytest.mark.parametrize(
    "name",
    [
        "conformer",
        "paraformer",
        "paraformer_aishell",
        "sensevoice",
        "fsmn_kws",
        "seaco_paraformer",
        "contextual_paraformer",
        "bicif_paraformer",
    ],
)
def test_empty_targets_are_trained_on_or_listed(tmp_path, families, name):
    lines = json_lines(families / "train.jsonl")[:3]
    manifest = write_lines(tmp_path / "train.jsonl", [*lines[:2], lines[2] | {"target": "", "target_len": 0}])
    alone = ("++dataset_conf.batch_size=1", "++train_conf.max_epoch=1", "++train_conf.log_interval=1")
    cli(*recipe(families, tmp_path / "out", *alone, name=name, train=manifest)).ok()
    listed = json_lines(tmp_path / "out/bad_data.jsonl") if (tmp_path / "out/bad_data.jsonl").exists() else []
    trained = [
        row for row in metrics(tmp_path / "out", "train") if row["loss"] is not None and math.isfinite(row["loss"])
    ]
    assert (len(trained), [row["line"] for row in listed]) == (
        (2, [3]) if name in ("paraformer_aishell", "seaco_paraformer") else (3, [])
    )
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "out/model.pt").values())


def test_stochastic_depth_is_exact_at_stage_2_and_refused_at_stage_3(tmp_path, corpus):
    def train(label, *overrides, ranks=2):
        depth = (
            "++encoder_conf.stochastic_depth_rate=0.5",
            "++encoder_conf.use_cnn_module=false",
            "++train_conf.max_epoch=1",
        )
        return cli(*recipe(corpus, tmp_path / label, *PLAIN_SGD, *depth, *overrides, name="conformer"), ranks=ranks)

    train("one", "++train_conf.accum_grad=2", ranks=1).ok()
    train("two", "--deepspeed_config=zero2").ok()
    assert_close(tmp_path / "two/model.pt", tmp_path / "one/model.pt", 1e-5)
    train("three", "--deepspeed_config=zero3").refused("stochastic_depth_rate=0.5", "Use stage 2")


@pytest.mark.learns
@pytest.mark.parametrize(("name", "stage"), [("paraformer_aishell", 0), ("conformer", 1), ("paraformer", 3)])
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
