"""Whisper from the command line: its names, its limits, and `check`, `evaluate` and `export`."""

import json
import os
import re
import shutil
import subprocess
import sys

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import yaml

from ds_train.backends.names import hub_name as name_on_the_hub
from ds_train.backends.names import model_type_of
from ds_train.metrics.normalization import words
from tests.support import tiny_whisper
from tests.support.marks import matrix
from tests.support.processes import TIMEOUT, cli, command_line, run
from tests.support.runs import assert_close, follow_readme, json_lines, ledger, metrics, weights, write_lines
from tests.support.tiny_whisper import MAX_LABELS, OPENAI_WHISPER, WITHOUT_DECODING, tune, with_openai_whisper

LEARNS = ("++optim_conf.lr=0.01", "++train_conf.max_epoch=2")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, whisper, corpus):
    output = tmp_path_factory.mktemp("tuned")
    cli(*tune(whisper, corpus, output, *LEARNS)).ok()
    return output


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("export")
    assert "checked that it loads" in cli("export", tuned, folder, "--checkpoint", "model.pt.avg2").ok().output
    return folder


def test_transformers_loads_the_export_as_it_is(whisper, tuned, exported):
    assert_close(run(tiny_whisper.state_dict, exported).value, tuned / "model.pt.avg2")
    ours, base = (json.loads((folder / "generation_config.json").read_text()) for folder in (exported, whisper))
    del base["transformers_version"]
    assert ours.items() >= (base | {"language": "en", "task": "transcribe"}).items()
    assert not list(exported.glob("model.pt*"))
    assert len({path.stat().st_mode for path in exported.iterdir()}) == 1
    assert not any(str(tuned.parent).encode() in path.read_bytes() for path in exported.iterdir())


def test_error_rates_are_those_of_stock_decoding(tmp_path, corpus, tuned, exported):
    manifest = corpus / "val.jsonl"
    cli("evaluate", exported, manifest, "--hypotheses", tmp_path / "heard.jsonl").ok()
    heard = [row["hypothesis"] for row in json_lines(tmp_path / "heard.jsonl")]
    assert heard == run(tiny_whisper.transcribe, exported, manifest).value
    assert any(heard)

    newest = ["".join(words(text)) for text in run(tiny_whisper.transcribe, tuned, manifest).value]
    expected = 100 * jiwer.cer([row["target"] for row in json_lines(manifest)], newest)
    assert metrics(tuned, "val")[-1]["cer"] == pytest.approx(expected)


def test_transcribe_and_the_readme_of_the_export_give_what_stock_decoding_does(corpus, tuned, exported):
    sources = [row["source"] for row in json_lines(corpus / "val.jsonl")]
    expected = run(tiny_whisper.transcribe, exported, corpus / "val.jsonl").value
    printed = cli("transcribe", tuned / "model.pt.avg2", *sources, "--json").ok().output
    assert [json.loads(line)["text"] for line in printed.splitlines() if line.startswith("{")] == expected
    assert f"base model:     {ledger(tuned)['provenance']['base']}\n" in (exported / "README.md").read_text()
    assert re.search(r"'text': '.+'", run(follow_readme, exported, sources[0]).ok().output)


def test_onnx_is_refused_by_name(tmp_path, tuned):
    cli("export", tuned, tmp_path / "onnx", "--format", "onnx").refused("this model is Whisper")


def test_a_tuned_model_is_tuned_again_in_its_language(tmp_path, corpus, tuned):
    arguments = [word for word in tune(tuned, corpus, tmp_path, WITHOUT_DECODING) if "language" not in word]
    assert "name no language" not in cli(*arguments).ok().output
    assert metrics(tmp_path, "val")[0]["loss"] == pytest.approx(metrics(tuned, "val")[-1]["loss"])


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_init_param_takes_either_kind_of_file(tmp_path, whisper, corpus, tuned, name):
    cli(*tune(whisper, corpus, tmp_path, WITHOUT_DECODING, f"++init_param={tuned / name}")).ok()
    assert metrics(tmp_path, "val")[0]["loss"] == pytest.approx(metrics(tuned, "val")[-1]["loss"])


def test_a_lost_copy_for_transformers_is_written_again(tmp_path, whisper, corpus, tuned):
    output = shutil.copytree(tuned, tmp_path / "out")
    os.truncate(output / "model.safetensors", 5000)
    assert "is written again" in cli(*tune(whisper, corpus, output, *LEARNS)).ok().output
    assert (output / "model.safetensors").read_bytes() == (tuned / "model.safetensors").read_bytes()


@pytest.mark.matrix
def test_tuning_in_the_models_own_folder_keeps_its_weights(tmp_path, whisper, corpus):
    folder = shutil.copytree(whisper, tmp_path / "model")
    cli(*tune(folder, corpus, folder, WITHOUT_DECODING)).ok()
    assert (folder / "model.safetensors.orig").read_bytes() == (whisper / "model.safetensors").read_bytes()


def clip_of(folder, seconds, **fields):
    path = folder / f"{seconds}s.wav"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, round(16000 * seconds)), 16000)
    return {"key": path.stem, "source": str(path), "target": "1", **fields}


def test_what_does_not_fit_is_left_out_and_listed(tmp_path, corpus):
    model = run(tiny_whisper.write, tmp_path / "model", seconds=30).value
    longest_text = "1" * (MAX_LABELS - 5)  # beside the prompt, the space and the end
    fitting = [clip_of(tmp_path, 30, language="en"), clip_of(tmp_path, 1, target=longest_text, language="de")]
    misfits = [
        clip_of(tmp_path, 30.5),
        clip_of(tmp_path, 31, source_len=2900, language="en"),
        clip_of(tmp_path, 2, target=longest_text + "1"),
        clip_of(tmp_path, 3, language="Klingon"),
    ]
    manifest = write_lines(tmp_path / "rows.jsonl", fitting + misfits)
    cli(*tune(model, corpus, tmp_path / "out", WITHOUT_DECODING, train=manifest, val=manifest, language="null")).ok()

    reasons = {row["key"]: row["reason"] for row in json_lines(tmp_path / "out/bad_data.jsonl")}
    assert reasons.keys() == {row["key"] for row in misfits}
    assert "max_source_length=3000" in reasons["30.5s"]
    assert "window of 30 s" in reasons["31s"]
    assert f"limit of {MAX_LABELS} tokens" in reasons["2s"]
    assert "Klingon" in reasons["3s"]
    assert metrics(tmp_path / "out", "val")[0]["loss"] == pytest.approx(run(tiny_whisper.loss, model, fitting).value)


def transcribe_long(folder, row):
    model, processor = tiny_whisper.load(folder)
    inputs = tiny_whisper.features(processor, [row], truncation=False, padding="longest", return_attention_mask=True)
    tokens = model.generate(**inputs, language="en", task="transcribe", return_timestamps=True)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def test_evaluate_decodes_the_whole_of_a_long_recording(tmp_path, exported):
    row = clip_of(tmp_path, 10, target="1 2 3 " * MAX_LABELS)
    cli("evaluate", exported, write_lines(tmp_path / "long.jsonl", [row]), "--hypotheses", tmp_path / "heard").ok()
    [heard] = json_lines(tmp_path / "heard")
    assert heard["hypothesis"] == run(transcribe_long, exported, row).value != ""


def test_check_reads_the_data_and_writes_nothing(tmp_path, whisper, corpus):
    assert "nothing found" in cli("check", *tune(whisper, corpus, tmp_path / "out")).ok().output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("++language=englsh", ["language=englsh", "Did you mean english?"]),
        ("++dataset_conf.new_tokens=[abc]", ["needs no dataset_conf.new_tokens", "byte-level"]),
        matrix("++dataset_conf.batch_type=token", ["in utterances"]),
        matrix("++task=summarise", ["task='summarise'", "translate"]),
        matrix("++lora_conf.rank=4", ["lora_conf.rank"]),
        matrix("++lora_conf.target_modules=[query]", ["query", "q_proj"]),
        matrix("++excludes=decoder", ["excludes is for FunASR's models"]),
        matrix("++specaug=SpecAug", ["specaug is for FunASR's models"]),
        matrix("++model_conf.dropout=0.5", ["model_conf.dropout is for FunASR's models"]),
        matrix("++scheduler=noamlr", ["scheduler=noamlr", "cosine"]),
    ],
)
def test_a_mistake_is_named(tmp_path, whisper, corpus, override, words):
    cli(*tune(whisper, corpus, tmp_path / "out", override)).refused(*words)
    assert not (tmp_path / "out").exists()


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "generation_config.json"])
def test_a_damaged_model_is_refused(tmp_path, whisper, corpus, name):
    model = shutil.copytree(whisper, tmp_path / "model")
    os.truncate(model / name, 100)
    cli(*tune(model, corpus, tmp_path / "out")).refused(str(model))


def logits_with_peft(base, tensors, rows):
    import peft

    model, processor = tiny_whisper.load(base)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "fc1"]), model)
    model.load_state_dict(tensors)
    return model(**tiny_whisper.batch(processor, rows)).logits.detach()


def test_lora_trains_alone_and_is_merged_for_transformers(tmp_path, whisper, corpus):
    lora = "++lora_conf={r:4,lora_alpha:12,target_modules:[q_proj,fc1]}"
    cli(*tune(whisper, corpus, tmp_path / "out", lora, "++optim_conf.lr=0.01")).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    tensors = weights(tmp_path / "out/model.pt")
    base = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items() if "lora_" not in name}
    assert_close(base, run(tiny_whisper.state_dict, whisper).value)

    rows = json_lines(corpus / "val.jsonl")
    expected = run(logits_with_peft, whisper, tensors, rows).value
    for folder in ("out", "export"):
        torch.testing.assert_close(run(tiny_whisper.logits, tmp_path / folder, rows).value, expected, atol=1e-4, rtol=0)
    assert (run(tiny_whisper.logits, whisper, rows).value - expected).abs().max() > 0.1
    cli(*tune(whisper, corpus, tmp_path / "out", lora, "++lora_conf.lora_alpha=4")).refused("lora_alpha was 12")


@pytest.mark.parametrize(
    ("recipe", "hub_name"),
    [
        ({"model": "Whisper-large-v3"}, "openai/whisper-large-v3"),
        ({"model": "Whisper-large-v1"}, "openai/whisper-large"),
        ({"model": "whisper-Tiny.en"}, "openai/whisper-tiny.en"),
        ({"model": "distil-whisper/distil-small.en"}, "distil-whisper/distil-small.en"),
        ({"model": "iic/Whisper-large-v3"}, None),
        ({"model": "someone/whisper-llm", "hub": "ms"}, None),
        ({"model": "Whisper-tiny", "trust_remote_code": True, "remote_code": "mine.py"}, None),
        ({"model": "WhisperWarp"}, None),
        ({"model": "paraformer-zh"}, None),
    ],
)
def test_which_names_mean_whisper_on_hugging_face(recipe, hub_name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (model_type_of(recipe) == "whisper") == bool(hub_name)
    assert hub_name is None or name_on_the_hub(recipe["model"]) == hub_name


def cache_with(model, name, folder):
    """Hugging Face's cache, as it is after a download."""
    repository = folder / f"models--{name.replace('/', '--')}"
    shutil.copytree(model, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    return folder


def offline(cache, *arguments):
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = str(cache)
    constants.HF_HUB_OFFLINE = True
    command_line(*arguments)


@pytest.mark.matrix
def test_the_settings_of_funasrs_script_take_effect(tmp_path, whisper, corpus):
    cache = cache_with(whisper, "openai/whisper-large-v3", tmp_path / "cache")
    settings = f"""model=Whisper-large-v3 model_conf.hub=openai train_data_set_list={corpus}/train.jsonl
        valid_data_set_list={corpus}/val.jsonl dataset_conf.batch_size=4 dataset_conf.num_workers=1
        train_conf.output_dir=exp/whisper train_conf.max_epoch=1 train_conf.lr=1e-5 train_conf.warmup_steps=500
        optim=adam optim_conf.lr=1e-5 scheduler=warmuplr scheduler_conf.warmup_steps=500"""
    output = run(offline, cache, *(f"++{word}" for word in settings.split()), cwd=tmp_path).ok().output
    assert "not a setting" not in output
    [step] = metrics(tmp_path / "exp/whisper", "train")
    assert (step["step"], step["lr"]) == (10, pytest.approx(1e-5 * 10 / 500))
    assert yaml.safe_load((tmp_path / "exp/whisper/config.yaml").read_text())["optim_conf"] == {"lr": 1e-5}

    run(offline, cache, "evaluate", "openai/whisper-large-v3", corpus / "val.jsonl", cwd=tmp_path).ok()
    (written,) = tmp_path.glob("evaluation/val.whisper-large-v3.*.jsonl")
    assert len(json_lines(written)) == 11
    run(offline, cache, *tune("Whisper-huge", corpus, tmp_path / "none")).refused("openai/whisper-huge")


def python(code, *arguments, cwd, **variables):
    """Run the code in a new interpreter, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    env = os.environ | variables
    finished = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.matrix
def test_it_needs_no_funasr(tmp_path, whisper, corpus):
    code = """if True:
        import json, sys
        sys.modules["funasr"] = None
        from ds_train.cli import main
        sys.exit(max(main(arguments) for arguments in json.loads(sys.argv[1])))"""
    commands = [
        tune(whisper, corpus, tmp_path / "out", "++scheduler=warmuplr"),
        ["export", f"{tmp_path}/out", f"{tmp_path}/export"],
        ["evaluate", f"{tmp_path}/export", f"{corpus}/val.jsonl"],
    ]
    assert "WER" in python(code, json.dumps(commands), cwd=tmp_path)


def logits_of_funasr_and_transformers(funasr_folder, transformers_folder, rows):
    from funasr import AutoModel

    model, processor = tiny_whisper.load(transformers_folder)
    batch = tiny_whisper.batch(processor, rows)
    features, tokens = batch["input_features"], batch["labels"].clamp(min=0)
    funasrs_model = AutoModel(model=str(funasr_folder), device="cpu", disable_update=True, ncpu=1).model.model
    with torch.no_grad():
        return funasrs_model(features, tokens), model(input_features=features, decoder_input_ids=tokens).logits


@pytest.mark.matrix
def test_stock_funasr_loads_the_funasr_format_with_the_same_logits(tmp_path, corpus, tuned, exported):
    if not OPENAI_WHISPER.is_dir():
        pytest.skip("FunASR's Whisper class needs openai-whisper, which `make test-matrix` installs")
    variables = {"PYTHONPATH": f"{OPENAI_WHISPER}:{os.environ['PYTHONPATH']}", "HF_HUB_OFFLINE": "1"}
    export = "import sys; from ds_train.cli import main; sys.exit(main())"
    arguments = ("export", tuned / "model.pt.avg2", tmp_path / "a", "--format=funasr")
    assert "checked that it loads" in python(export, *arguments, cwd=tmp_path, **variables)

    moved = (tmp_path / "a").rename(tmp_path / "moved")
    rows = json_lines(corpus / "val.jsonl")
    actual, expected = run(with_openai_whisper, logits_of_funasr_and_transformers, moved, exported, rows).value
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
