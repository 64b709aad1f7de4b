"""An export's README, as Hugging Face's own library reads it."""

import json

import pytest
from huggingface_hub import ModelCard

from ds_train.checkpoint.ledger import Checkpoint, Ledger, Provenance
from ds_train.monitoring import licenses, model_card
from ds_train.monitoring.model_card import ExportFacts, Verification
from tests.support import tiny_whisper
from tests.support.one_launch import cli_all
from tests.support.runs import json_lines, write_lines

SCORED = (Checkpoint(name="model.pt.ep1", step=1, scores={"/data/val": {"loss": 1.0, "cer": 4.567, "wer": 9.0}}),)


def card_of(form, **provenance):
    ledger = Ledger(checkpoints=SCORED, provenance=Provenance(**provenance))
    return ModelCard(model_card.text(ledger, "model.pt.ep1", "print()", form))


def scores_in(card):
    return {result.metric_type: result.metric_value for result in card.data.eval_results or ()}


def test_the_card_has_the_base_model_the_languages_and_the_scores():
    card = card_of(ExportFacts("transformers"), base="openai/whisper-tiny", base_license="mit", languages=("de", "no"))
    assert (card.data.base_model, card.data.license, card.data.language) == ("openai/whisper-tiny", "mit", ["de", "no"])
    assert scores_in(card) == {"cer": 4.57, "wer": 9.0}
    assert "/data" not in card.content


def test_a_converted_model_claims_only_its_own_scores_and_a_folder_is_no_base_model():
    verification = Verification(9, {"sherpa-onnx (int8)": {"cer": 6.0, "wer": 11.0}, "torch": {"cer": 5.0, "wer": 8.0}})
    assert scores_in(card_of(ExportFacts("onnx", "int8", True, verification))) == {"cer": 6.0, "wer": 11.0}
    unverified = card_of(ExportFacts("onnx", "int8", True), base="my: folder")
    assert (scores_in(unverified), unverified.data.base_model, unverified.data.license) == ({}, None, None)


@pytest.mark.parametrize(
    ("readme", "fields"),
    [
        ("---\r\nlicense: cc-by-nc-4.0\r\n---\r\n", {"license": "cc-by-nc-4.0"}),
        ("---\nlicense: Apache License 2.0\n---\n", {"license": "apache-2.0"}),
        ("---\nlicense: other\nlicense_name: Our Terms\n---\n", {"license": "other", "license_name": "our-terms"}),
        ("---\nlicense: /home/me/LICENSE\n---\n", {"license": "other"}),
        ("---\nlicense: [\n---\n", {}),
        ("license: mit\n", {}),
    ],
)
def test_a_licence_is_read_from_the_base_models_card(tmp_path, readme, fields):
    (tmp_path / "README.md").write_bytes(readme.encode())
    assert licenses.card_fields(licenses.stated_in(tmp_path)) == fields


def test_a_second_run_keeps_the_licence_and_whisper_cpp_finds_its_files(tmp_path, whisper, corpus):
    base = tiny_whisper.edited_copy(whisper, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n")
    rows = json_lines(corpus / "val.jsonl")
    train = write_lines(tmp_path / "train.jsonl", [row | {"language": "German"} for row in rows[:4]] + rows[4:])
    first, second, export = tmp_path / "first", tmp_path / "second", tmp_path / "export"
    cli_all(
        tiny_whisper.tune(base, corpus, first, "++train_conf.max_steps=1", tiny_whisper.WITHOUT_DECODING),
        tiny_whisper.tune(
            first, corpus, second, "++train_conf.max_steps=1", tiny_whisper.WITHOUT_DECODING, train=train
        ),
        ("export", second, export, "--checkpoint=model.pt"),
    )
    card = ModelCard.load(export / "README.md")
    assert (card.data.license, card.data.language, card.data.library_name) == (
        "cc-by-4.0",
        ["de", "en"],
        "transformers",
    )
    assert scores_in(card).keys() == {"cer", "wer"}

    files = {name: json.loads((export / f"{name}.json").read_text()) for name in ("vocab", "added_tokens", "config")}
    assert sorted(files["vocab"].values()) == list(range(257))
    assert files["added_tokens"]["<|startoftranscript|>"] == 257
    assert files["config"]["max_length"] == tiny_whisper.MAX_LABELS
