"""The CTC models of transformers in onnxruntime."""

import shutil

import onnxruntime
import pytest
import torch

from ds_train.backends.runtimes import graphs
from ds_train.metrics.alignment import join_pieces
from tests.support import tiny_kinds
from tests.support.exports import assert_holds_no_path
from tests.support.marks import matrix
from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import run
from tests.support.runs import follow_readme, json_lines


def onnx_decode(folder, rows):
    from transformers import AutoProcessor

    session, processor = onnxruntime.InferenceSession(folder / "model.onnx"), AutoProcessor.from_pretrained(folder)
    clips = map(tiny_kinds.samples_of, rows)
    inputs = (processor.feature_extractor(clip, sampling_rate=16000, return_tensors="np") for clip in clips)
    return [processor.tokenizer.decode(session.run(None, dict(each))[0][0].argmax(-1)) for each in inputs]


def logits_of_both(kind, plain, folder, row):
    model, processor = tiny_kinds.load(kind, plain)
    inputs = processor.feature_extractor(tiny_kinds.samples_of(row), sampling_rate=16000, return_tensors="pt")
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)
    return torch.from_numpy(logits), model(**inputs).logits.detach()


@pytest.mark.parametrize("kind", [kind if kind == "wav2vec2" else matrix(kind) for kind in tiny_kinds.CTC])
def test_onnxruntime_hears_what_stock_transformers_does(tmp_path, tiny, corpus, kind):
    output, plain, full, small = (tmp_path / name for name in ("out", "plain", "full", "int8"))
    export = ("export", output, "--checkpoint=model.pt")
    _, _, printed, *_ = cli_all(
        tiny_kinds.tune(tiny(kind), corpus, output, "++train_conf.max_steps=1", f"++lora_only={kind == 'wavlm'}"),
        (*export, plain, "--no-verify"),
        (*export, full, "--format=onnx"),
        (*export, small, "--format=onnx", "--quantize=int8", "--no-verify"),
        ("evaluate", full, corpus / "val.jsonl", "--hypotheses", tmp_path / "heard.jsonl"),
    )
    assert "0 of 11 transcripts differ" in printed
    assert not (full / "model.safetensors").exists()
    assert_holds_no_path(full, tmp_path.parent)
    assert_holds_no_path(small, tmp_path.parent)
    assert b"MatMulInteger" in (small / "model.onnx").read_bytes()

    rows = json_lines(corpus / "val.jsonl")
    expected = run(tiny_kinds.transcribe, kind, plain, rows).value
    torch.testing.assert_close(*run(logits_of_both, kind, plain, full, rows[0]).value, rtol=0, atol=1e-4)
    assert run(onnx_decode, full, rows).value == expected
    assert [row["hypothesis"] for row in json_lines(tmp_path / "heard.jsonl")] == [join_pieces([x]) for x in expected]
    assert expected[0] in run(follow_readme, full, rows[0]["source"]).ok().output
    run(follow_readme, small, rows[0]["source"]).ok()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_weights_of_a_large_graph_are_beside_it_and_as_readable(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(graphs, "_LARGEST_FILE", 100)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 64), torch.randn(1, 2, 64)
    (traced := tmp_path / "traced").mkdir()
    torch.onnx.export(layer, (inputs,), traced / "model.onnx", input_names=["x"], dynamo=False)
    graphs.save(traced, tmp_path, precision)
    shutil.rmtree(traced)
    assert (tmp_path / "model.onnx.data").stat().st_mode == (tmp_path / "model.onnx").stat().st_mode
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), layer(inputs), rtol=0, atol=0.05)


@pytest.mark.matrix
def test_an_export_that_has_lost_its_vocabulary_is_not_sent_to_the_base_model_for_one(tmp_path, tiny, corpus):
    cli_all(
        tiny_kinds.tune(tiny("wav2vec2"), corpus, tmp_path / "out", "++train_conf.max_steps=1"),
        ("export", tmp_path / "out", tmp_path / "onnx", "--checkpoint=model.pt", "--format=onnx", "--no-verify"),
    )
    (tmp_path / "onnx/vocab.json").unlink()
    (finished,) = cli_each(("evaluate", tmp_path / "onnx", corpus / "val.jsonl"))
    finished.refused("Copy the whole folder, or export it again")


@pytest.mark.matrix
def test_a_model_that_generates_is_refused_for_onnx(tmp_path, tiny, corpus):
    trained, exported = cli_each(
        tiny_kinds.tune(tiny("moonshine"), corpus, tmp_path / "out", "++train_conf.max_steps=1"),
        ("export", tmp_path / "out", tmp_path / "onnx", "--checkpoint=model.pt", "--format=onnx"),
    )
    trained.ok()
    exported.refused("cannot be exported with --format onnx")
