"""Exports for a service: ONNX, merged LoRA, and the README that goes with each."""

import json
import re
import shutil

import jiwer
import pytest
import torch
import yaml

from tests.support.exports import BARELY, last_json, sources_of, write_normalization
from tests.support.marks import matrix
from tests.support.one_launch import cli_all, cli_each, run_each
from tests.support.processes import cli, command_line, run
from tests.support.runs import follow_readme, json_lines, ledger, recipe, snapshot, stock_decode, weights

CHATS = {"train": "val_chat.jsonl", "val": "val_chat.jsonl"}


def onnx_decode(folder, name, sources, batch_size=1):
    import funasr_onnx

    results = getattr(funasr_onnx, name)(str(folder), batch_size=batch_size, intra_op_num_threads=1)(sources)
    if name == "Paraformer":
        results = [result["preds"] for result in results]
    return [result if isinstance(result, str) else result[0] for result in results]


def export_in_both_formats(output, root):
    cli_all(("export", output, root / "onnx", "--format", "onnx"), ("export", output, root / "torch"))


@pytest.fixture(scope="module")
def paraformer(tmp_path_factory, corpus):
    """With features of another width than the released models', and a file that normalises them."""
    folder = tmp_path_factory.mktemp("paraformer")
    features = ("++frontend_conf.n_mels=20", f"++frontend_conf.cmvn_file={write_normalization(folder / 'mvn', 140)}")
    cli(*recipe(corpus, folder / "out", *BARELY, *features, name="paraformer")).ok()
    return folder / "out"


def test_funasr_onnx_opens_a_paraformer_and_hears_what_torch_does(tmp_path, corpus, paraformer):
    before = snapshot(paraformer)
    printed = cli("export", paraformer, tmp_path / "onnx", "--format", "onnx").ok().output
    assert "checked that onnxruntime agrees with torch" in printed
    assert "Warning" not in printed
    assert snapshot(paraformer) == before
    names = {path.name for path in (tmp_path / "onnx").iterdir()}
    assert names == {"model.onnx", "config.yaml", "am.mvn", "tokens.json", "README.md"}
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in (tmp_path / "onnx").iterdir())
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()

    sources = sources_of(corpus)
    sizes = (1, 4)
    in_torch = run_each(stock_decode, *((sources, size) for size in sizes), model=str(paraformer))
    in_onnx = run_each(onnx_decode, *((tmp_path / "onnx", "Paraformer", sources, size) for size in sizes))
    for (expected, _), actual in zip(in_torch, in_onnx, strict=True):
        assert len(set(expected)) > 5
        assert actual == expected
    assert "preds" in run(follow_readme, tmp_path / "onnx", sources[0]).ok().output

    # Earlier releases wrote no description of the runtime.
    earlier = shutil.copytree(tmp_path / "onnx", tmp_path / "earlier")
    config = yaml.safe_load((earlier / "config.yaml").read_text())
    (earlier / "config.yaml").write_text(yaml.safe_dump({key: config[key] for key in ("model_conf", "frontend_conf")}))
    for printed in cli_all(*(("transcribe", folder, sources[0], "--json") for folder in (tmp_path / "onnx", earlier))):
        assert last_json(printed)["text"] == in_onnx[0][0]


@pytest.mark.parametrize(
    ("name", "model", "overrides"),
    [
        ("sensevoice", "SenseVoiceSmall", ()),
        matrix("paraformer_lora", "Paraformer", ("++optim_conf.lr=0.01", "++scheduler_conf.warmup_steps=1")),
        matrix("paraformer", "Paraformer", ("++model_conf.predictor_bias=0", "++frontend_conf.lfr_n=3")),
    ],
)
def test_funasr_onnx_opens_other_models_that_have_no_normalization(tmp_path, families, name, model, overrides):
    cli(*recipe(families, tmp_path / "out", *BARELY, *overrides, name=name)).ok()
    export_in_both_formats(tmp_path / "out", tmp_path)
    exported = [*(tmp_path / "onnx").iterdir(), *(tmp_path / "torch").iterdir()]
    assert str(families).encode() in (families / "sensevoice.model").read_bytes()
    assert not any(str(families).encode() in path.read_bytes() for path in exported)
    expected, _ = run(stock_decode, sources_of(families), model=str(tmp_path / "out")).value
    assert len(set(expected)) > 3
    assert run(onnx_decode, tmp_path / "onnx", model, sources_of(families)).value == expected


@pytest.mark.matrix
def test_funasr_onnx_writes_a_paraformers_punctuation_also_in_a_batch(tmp_path, corpus, paraformer):
    folder = shutil.copytree(paraformer, tmp_path / "run")
    (folder / "tokens.txt").write_text("<blank> <s> </s> , the . cat e-mail sat ? on ! mat <unk>".replace(" ", "\n"))
    (folder / "ledger.json").write_text(json.dumps(ledger(folder) | {"asset_sizes": {}}))
    cli("export", folder, tmp_path / "onnx", "--format", "onnx", "--no-verify").ok()
    for size in (1, 4):
        expected, _ = run(stock_decode, sources_of(corpus), size, model=str(folder)).value
        assert set(",.?!") & set("".join(expected))
        assert run(onnx_decode, tmp_path / "onnx", "Paraformer", sources_of(corpus), size).value == expected


@pytest.mark.matrix
@pytest.mark.learns
def test_funasr_onnx_transcribes_real_digits_as_well_as_torch(tmp_path, digits, digit_paraformer):
    export_in_both_formats(digit_paraformer, tmp_path)

    def cer(texts):
        references = [line["target"] for line in json_lines(digits / "val.jsonl")]
        return 100 * jiwer.cer(references, [text.replace(" ", "") for text in texts])

    in_torch = cer(run(stock_decode, sources_of(digits), model=str(tmp_path / "torch")).value[0])
    assert in_torch < 60
    in_onnx = cer(run(onnx_decode, tmp_path / "onnx", "Paraformer", sources_of(digits)).value)
    assert in_onnx == pytest.approx(in_torch, abs=0.2)


def export_with_a_fault(fault, *arguments):
    from funasr.models.sanm.encoder import SANMEncoderExport

    forward = SANMEncoderExport.forward

    def faulty(self, speech, speech_lengths):
        if fault == "scale":
            return forward(self, speech * 1.1, speech_lengths)
        return forward(self, speech[:, :512], speech_lengths.clamp(max=512))

    SANMEncoderExport.forward = faulty
    command_line("export", *arguments, "--format", "onnx")


@pytest.mark.parametrize("fault", [matrix("scale"), "only in long utterances"])
def test_a_graph_that_is_not_the_model_is_not_exported(tmp_path, paraformer, fault):
    finished = run(export_with_a_fault, fault, paraformer, tmp_path / "onnx")
    assert finished.statuses == [1]
    assert "the ONNX graph is not the model" in finished.output
    assert list(tmp_path.iterdir()) == []


NOT_FOR_ONNX = {
    "this model is SeacoParaformer": {"model": "SeacoParaformer"},
    "encoder, ConformerEncoder": {"encoder": "ConformerEncoder"},
    "normalize=UtteranceMVN": {"normalize": "UtteranceMVN", "normalize_conf": {}},
    "tail_threshold": {"predictor_conf": {"idim": 32, "l_order": 1, "r_order": 1}},
    "the weights are of another model": {"frontend_conf": {"n_mels": 30}},
}


def test_what_onnx_cannot_hold_is_refused_by_name(tmp_path, paraformer):
    config = yaml.safe_load((paraformer / "config.yaml").read_text())
    commands = []
    for number, change in enumerate(NOT_FOR_ONNX.values()):
        folder = shutil.copytree(paraformer, tmp_path / str(number))
        (folder / "config.yaml").write_text(yaml.safe_dump(config | change))
        (folder / "ledger.json").write_text(json.dumps(ledger(folder) | {"asset_sizes": {}}))
        commands.append(("export", folder, tmp_path / "onnx", "--format", "onnx"))
    for words, finished in zip(NOT_FOR_ONNX, cli_each(*commands), strict=True):
        finished.refused(words)
    assert not (tmp_path / "onnx").exists()


def stock_scores(folder):
    """The outputs of the parts that LoRA adapts, for fixed inputs."""
    from funasr import AutoModel

    model = AutoModel(model=str(folder), device="cpu", disable_update=True, ncpu=1).model
    torch.manual_seed(0)
    with torch.no_grad():
        if hasattr(model, "llm"):
            return model.llm(torch.randint(20, (2, 9))).logits
        encoded, lengths = model.encode(torch.randn(2, 20, 560), torch.tensor([20, 20]))
        return model.cal_decoder_with_predictor(encoded, lengths, torch.randn(2, 5, 32), torch.tensor([5, 5]))[0]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("paraformer_lora", ("++encoder_conf.lora_list=[q,v,o]", "++decoder_conf.lora_list=[q,v]")),
        matrix("paraformer_lora", ()),
        matrix("fun_asr_nano_lora", ()),
    ],
)
def test_merged_lora_is_a_plain_model_with_the_same_outputs(tmp_path, families, name, overrides):
    fast = ("++optim_conf.lr=0.05", "++scheduler_conf.warmup_steps=1", "++train_conf.max_steps=2")
    sets = CHATS if "nano" in name else {}
    cli(*recipe(families, tmp_path / "out", *BARELY, *fast, *overrides, name=name, **sets)).ok()
    export = ("export", tmp_path / "out")
    cli_all((*export, tmp_path / "adapted"), (*export, tmp_path / "merged", "--merge-lora"))
    assert "lora" not in (tmp_path / "merged/config.yaml").read_text()

    adapted = weights(tmp_path / "adapted/model.pt")
    base = {name: tensor for name, tensor in adapted.items() if "lora" not in name}
    assert weights(tmp_path / "merged/model.pt").keys() == base.keys() < adapted.keys()

    shutil.copytree(tmp_path / "merged", tmp_path / "base")
    torch.save({"state_dict": base}, tmp_path / "base/model.pt")
    expected, merged, unadapted = run_each(stock_scores, *([tmp_path / each] for each in ("adapted", "merged", "base")))
    torch.testing.assert_close(merged, expected, rtol=0, atol=1e-4)
    assert (unadapted - expected).abs().max() > 0.01, "LoRA has to matter"


def test_there_has_to_be_lora_to_merge(tmp_path, paraformer):
    cli("export", paraformer, tmp_path / "merged", "--merge-lora").refused("no LoRA to merge")


def test_the_readme_says_what_the_model_is_and_its_lines_load_it(tmp_path, corpus, paraformer):
    base = shutil.copytree(paraformer, tmp_path / "<b>base")
    sets = (f"++train_data_set_list={corpus}/train.jsonl", f"++valid_data_set_list={corpus}/val.jsonl")
    cli(f"++model='{base}'", *sets, f"++output_dir={tmp_path}/out", *BARELY).ok()
    cli("export", tmp_path / "out/model.pt.best", tmp_path / "export").ok()

    readme = (tmp_path / "export/README.md").read_text()
    hours = sum(line["source_len"] for line in json_lines(corpus / "train.jsonl")) / 360_000
    assert "\n    base model:     <b>base\n" in readme
    assert f"{hours:.2f} hours, in 40 utterances" in readme
    loss = json_lines(tmp_path / "out/metrics.jsonl")[0]["loss"]
    assert re.search(rf"\n    start +{loss:.4f} .*\n    this model ", readme)
    assert "/" not in readme
    source = sources_of(corpus)[0]
    (expected,), _ = run(stock_decode, [source], model=str(tmp_path / "export")).value
    assert repr(expected) in run(follow_readme, tmp_path / "export", source).ok().output
