"""How text is fitted to a CTC model, and the model to the text. These run in this process, without training."""

import json
import shutil
import string
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from ds_train import backends
from ds_train.checkpoint.folder import write_assets
from ds_train.config.parsing import parse_settings
from ds_train.speech.audio.clips import BadUtterance
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, warn_once
from tests.support import tiny_kinds
from tests.support.runs import json_lines, write_lines
from tests.support.tiny_whisper import edited_copy

UPPER, LOWER = string.ascii_uppercase + "'", string.ascii_lowercase
SECOND = np.random.default_rng(0).normal(size=16000).astype("float32")


@pytest.fixture
def start(tmp_path, corpus, monkeypatch):
    """Return a function that does what start-up does, for a corpus with these texts."""

    def start(base, *texts, stated=(), **recipe):
        said = []
        warn_once.cache_clear()
        for level in ("info", "warning"):
            monkeypatch.setattr(log, level, lambda message, **_: said.append(message))
        rows = [row | {"target": text} for row, text in zip(json_lines(corpus / "train.jsonl"), texts, strict=False)]
        for row, language in zip(rows, stated, strict=False):
            row["language"] = language
        number = len(list(tmp_path.glob("*.jsonl")))
        manifest, output = write_lines(tmp_path / f"{number}.jsonl", rows), tmp_path / f"out{number}"
        given = {"model": str(base), "output_dir": str(output), "train_data_set_list": str(manifest)} | recipe
        backend = backends.for_recipe(given)
        recipe = backend.resolve_recipe(given)
        backend.check_for_training(recipe)
        settings = parse_settings(recipe)
        model = backend.build_model(recipe)
        model.load_initial_weights(settings, resumes=False)
        model.freeze(settings)
        write_assets(model.assets(output), output)
        model.library_weights.write(model.module.state_dict(), output / "model.safetensors")
        return SimpleNamespace(model=model, folder=output, said="\n".join(said))

    return start


def head_by_symbol(kind, folder, **options):
    model, processor = tiny_kinds.load(kind, folder, **options)
    head = model.ctc_head if kind == "parakeet" else model.lm_head
    rows = torch.cat([head.weight.flatten(1), head.bias[:, None]], dim=1).tolist()
    return dict(zip(processor.tokenizer.convert_ids_to_tokens(range(len(rows))), rows, strict=True))


def spelt_by_stock(kind, started, text):
    """Our labels for a text, decoded by the tokenizer that stock transformers loads from the run's folder."""
    labels = started.model.example(SECOND, text, "")["labels"][0].tolist()
    return tiny_kinds.load(kind, started.folder)[1].tokenizer.decode(labels, group_tokens=False)


@pytest.mark.parametrize(
    ("symbols", "language", "text", "expected"),
    [
        (UPPER, None, "Well-known, isn’t it?", "WELL KNOWN ISN'T IT"),
        (LOWER, None, "“It's\tA|b” <noise> so\u00adft", "its a b soft"),
        (UPPER + LOWER + ".", None, "Mr. Li!", "Mr. Li"),
        (UPPER, None, "Straße 5% cafe\u0301", "STRAßE 5% CAFÉ"),
        (UPPER, None, "ılık", "ıLıK"),
        (UPPER, "Turkish", "ılık iz", "ILIK İZ"),
        (LOWER, "tr", "ILIK İZ", "ılık iz"),
        ("'", None, "می\u200cروم، 你好，再见。", "می\u200cروم 你好再见"),
        ("'-·་", None, "Peut-être - col·legi [noise] བོད་སྐད", "peut-être col·legi བོད་སྐད"),
    ],
)
def test_text_gets_the_vocabularys_case_and_punctuation(symbols, language, text, expected):
    from ds_train.backends.huggingface.ctc.spelling import Spelling

    assert Spelling(symbols, language).fit(text) == expected


def test_text_that_the_model_can_spell_leaves_it_as_it_is(start, tiny):
    started = start(tiny("wav2vec2"), "a b, c.", "Cab <unk> 12")
    assert head_by_symbol("wav2vec2", started.folder) == head_by_symbol("wav2vec2", tiny("wav2vec2"))
    assert spelt_by_stock("wav2vec2", started, "a b, c.") == "A B C"
    assert "5 letters put in upper case; ',' (1), '.' (1) removed; 1 tag" in started.said


@pytest.mark.parametrize(("kind", "added", "spelt"), [("wav2vec2", "É", "CÉ 123"), ("parakeet", "é", "cé 123")])
def test_a_few_new_characters_are_added(start, tiny, kind, added, spelt):
    started = start(tiny(kind), "abc 123", "cé")
    before, after = head_by_symbol(kind, tiny(kind)), head_by_symbol(kind, started.folder)
    assert list(after) == [*before, added]
    assert before.items() <= after.items()
    assert spelt_by_stock(kind, started, "cé 123") == spelt
    assert f"gains 1 character of the training text: '{added}' (1)" in started.said


@pytest.mark.parametrize("kind", ["wav2vec2", "w2v-bert", "parakeet"])
def test_another_alphabet_gets_a_new_vocabulary_that_keeps_the_rows_that_stay(start, tiny, kind):
    started = start(tiny(kind), *["Да, нет а", "да a 1"] * 20)
    before, after = head_by_symbol(kind, tiny(kind)), head_by_symbol(kind, started.folder)
    assert "2" not in after
    for symbol, was in (("<pad>", "<pad>"), ("1", "1"), ("a", "a" if kind == "parakeet" else "A")):
        assert after[symbol] == before[was]
    assert ("▁нет" in after) == (kind == "parakeet")
    assert spelt_by_stock(kind, started, "Нет, да 1") == "нет да 1"
    config = json.loads((started.folder / "config.json").read_text())
    assert list(after).index("<pad>") == config["pad_token_id"]


def with_symbols(model, folder, renamed, **tokenizer_config):
    """Copy a model, with some symbols renamed in its vocabulary, or in each of them."""

    def rename(ids):
        return {renamed.get(key, key): rename(row) if isinstance(row, dict) else row for key, row in ids.items()}

    edited_copy(model, folder, tokenizer_config={"added_tokens_decoder": None, **tokenizer_config})
    (folder / "vocab.json").write_text(json.dumps(rename(json.loads((model / "vocab.json").read_text()))))
    return folder


@pytest.mark.parametrize("kind", ["wav2vec2", "mms"])
@pytest.mark.parametrize("text", ["a b", "a b é"])
def test_a_tokenizers_own_names_and_case_are_followed(tmp_path, start, tiny, kind, text):
    renamed = {"<pad>": "[PAD]", "<unk>": "[UNK]", "|": " "}
    base = with_symbols(
        tiny(kind), tmp_path / "base", renamed, pad_token="[PAD]", unk_token="[UNK]", do_lower_case=True
    )
    started = start(base, text, language="en")
    assert spelt_by_stock(kind, started, text) == text
    assert started.model.module.config.pad_token_id == 0


def without_a_head(model, folder):
    """As a pretrained encoder is released: with no head, no tokenizer, and no vector for masked frames."""
    edited_copy(model, folder, config={"architectures": ["HubertModel"]})
    for name in ("vocab.json", "tokenizer_config.json"):
        (folder / name).unlink()
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name.removeprefix("hubert."): each for name, each in tensors.items() if name.startswith("hubert.")}
    del kept["masked_spec_embed"]
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    return folder


def test_a_model_without_a_head_gets_one_which_trains_also_under_lora(tmp_path, start, tiny):
    base = without_a_head(tiny("hubert", noisy=True), tmp_path / "base")
    started, again = (start(base, "It's B.", lora_only=True) for _ in range(2))
    assert list(head_by_symbol("hubert", started.folder)) == ["<pad>", "<unk>", "|", "'", "b", "i", "s", "t"]
    torch.testing.assert_close(*(each.model.module.state_dict() for each in (started, again)), rtol=0, atol=0)
    assert started.model.module.lm_head.weight.requires_grad
    backend = backends.for_model(str(base))
    with pytest.raises(UserError, match="has no CTC head"):
        backend.build_model(backend.read_model_folder(base))


def test_init_param_keeps_its_rows_with_its_own_symbols(start, tiny):
    first = start(tiny("wav2vec2"), "жз")
    torch.save(first.model.module.state_dict(), first.folder / "model.pt")
    second = start(tiny("wav2vec2"), "зи", init_param=str(first.folder / "model.pt"))
    assert head_by_symbol("wav2vec2", second.folder)["з"] == head_by_symbol("wav2vec2", first.folder)["з"]
    assert "delay_ratio" not in second.model.recipe["scheduler_conf"]
    with pytest.raises(UserError, match="weights and their own tokenizer"):
        start(tiny("wav2vec2"), "зи", init_param=shutil.copy(first.folder / "model.pt", first.folder.parent))


@pytest.mark.parametrize(
    ("stated", "adapter"), [(["fr", "French"], "fra"), (["fr"], "eng"), (["fr", "fr", "en"], "eng")]
)
def test_mms_takes_the_language_that_most_lines_state_if_none_states_another(start, tiny, stated, adapter):
    started = start(tiny("mms"), "1", "2", "3", stated=stated)
    expected = tiny_kinds.state_dict("mms", tiny("mms"), target_lang=adapter)
    torch.testing.assert_close(tiny_kinds.state_dict("mms", started.folder), expected, rtol=0, atol=0)


def test_an_llm_stores_the_language_of_its_lines(start, tiny):
    started = start(tiny("qwen3-asr"), "1", "2", stated=["de", "de"])
    assert "\nlanguage: de\n" in (started.folder / "config.yaml").read_text()


def test_greek_capitals_end_in_the_final_sigma(start, tiny):
    text = "ΣΤΟΥΣ ΔΡΟΜΟΥΣ, Σ"
    assert spelt_by_stock("wav2vec2", start(tiny("wav2vec2"), text), text) == text.lower().replace(",", "")


@pytest.mark.parametrize(("language", "adapter"), [("French", "fra"), ("srp-script_latin",) * 2, ("sw", "eng")])
def test_mms_starts_from_its_languages_adapter_and_trains_only_that(start, tiny, language, adapter):
    started = start(tiny("mms"), "123", language=language)
    expected = tiny_kinds.state_dict("mms", tiny("mms"), target_lang=adapter)
    torch.testing.assert_close(tiny_kinds.state_dict("mms", started.folder), expected, rtol=0, atol=0)
    assert spelt_by_stock("mms", started, "15 2") == "15 2"
    assert ("no adapter for language=sw" in started.said) == (language == "sw")
    trained = {name for name, parameter in started.model.module.named_parameters() if parameter.requires_grad}
    assert trained == safetensors.torch.load_file(tiny("mms") / f"adapter.{adapter}.safetensors").keys()


def test_a_text_is_refused_exactly_when_its_loss_is_infinite(start, tiny):
    model = start(tiny("wav2vec2"), "1").model
    stock, processor = tiny_kinds.load("wav2vec2", tiny("wav2vec2"))
    for text in ("12" * 24, "12" * 24 + "3", "12" * 25, "1" * 25, "1" * 26, ""):
        inputs = processor(SECOND, text=text or "<pad>", sampling_rate=16000, return_tensors="pt")
        if stock(**inputs).loss.isfinite():
            model.example(SECOND, text, "")
        else:
            with pytest.raises(BadUtterance, match="too long for its audio"):
                model.example(SECOND, text, "")


@pytest.mark.parametrize("kind", ["wav2vec2", "w2v-bert"])
def test_a_clip_that_is_shorter_than_a_masked_span_trains(start, tiny, kind):
    from ds_train.model.passes import applied

    model = start(tiny(kind, noisy=True), "1").model
    with applied(model.module.train(), model.passes, torch.device("cpu")):
        loss, _, _ = model.module(**model.batch([model.example(SECOND[:1600], "1", "")]))
    assert loss.isfinite()


def test_no_path_and_no_code_is_copied_from_the_base_model(tmp_path, start, tiny):
    private = {"_name_or_path": "/home/someone/model", "auto_map": {"AutoTokenizer": ["someone.Tokenizer", None]}}
    with_lm = {"processor_class": "Wav2Vec2ProcessorWithLM"}
    files = {"config": private | {"dtype": "bfloat16"}, "tokenizer_config": private | with_lm}
    started = start(edited_copy(tiny("wav2vec2"), tmp_path / "base", processor_config=with_lm, **files), "1")
    texts = "".join(path.read_text() for path in started.folder.glob("*.json"))
    assert [word for word in ("someone", str(tmp_path), "WithLM", "bfloat16") if word in texts] == []


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("wav2vec2", {"model_conf": {"hiden_dropout": 0.1}}, "Did you mean hidden_dropout"),
        ("wav2vec2", {"model_conf": {"hidden_size": 64}}, "hidden_size is not known"),
        ("wav2vec2", {"model_conf": {"mask_time_prob": 5}}, "at least 0, and under 1"),
        ("wav2vec2", {"model_conf": {"mask_time_length": 0}}, "like the model's own, which is 10"),
        ("wav2vec2", {"model_conf": {"adapters_only": True}}, "needs a model with adapters"),
        ("wav2vec2", {"dataset_conf": {"pack": True}}, "pack is for Whisper"),
        ("wav2vec2", {"specaug": "SpecAug"}, "specaug is for FunASR's models"),
        ("parakeet", {"task": "translate"}, "task=translate is for Whisper"),
        ("mms", {"language": "sr"}, "several of the model's adapters.*srp-script_cyrillic"),
    ],
)
def test_a_setting_that_does_not_suit_the_model_is_named(start, tiny, kind, recipe, message):
    with pytest.raises(UserError, match=message):
        start(tiny(kind), "1", **recipe)


@pytest.mark.parametrize(("pattern", "message"), [("vocab*", "has no tokenizer"), ("processor*", "feature extractor")])
def test_a_missing_part_is_named(tmp_path, start, tiny, pattern, message):
    base = shutil.copytree(tiny("wav2vec2"), tmp_path / "base", ignore=shutil.ignore_patterns(pattern, "added*"))
    with pytest.raises(UserError, match=message):
        start(base, "1")


@pytest.mark.parametrize(
    ("stated", "language", "asked", "answer"),
    [
        ("", "English", "language English<asr_text>", "12"),
        ("cmn_hans_cn", "en", "language Chinese<asr_text>", "12"),
        ("tl", None, "language Filipino<asr_text>", "12"),
        ("sw", None, "assistant\n", "language None<asr_text>12"),
    ],
)
def test_an_llm_learns_just_what_it_must_write_after_the_request(start, tiny, stated, language, asked, answer):
    model = start(tiny("qwen3-asr"), "12", language=language).model
    example = model.example(SECOND, "12", stated)
    ids, labels = example["input_ids"][0], example["labels"][0]
    assert model.tokenizer.decode(labels[labels >= 0]) == f"{answer}<|im_end|>"
    assert model.tokenizer.decode(ids[: int((labels < 0).sum()) + 1]).endswith(asked)


def test_nanos_features_are_kaldis(start, tiny):
    ours = start(tiny("nano"), "1", language="en").model.example(SECOND, "1", "")["input_features"]
    stock = tiny_kinds.load("nano", tiny("nano"))[1].feature_extractor(SECOND)["input_features"]
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-3)


def test_a_transcript_that_spells_a_special_token_stays_text(start, tiny):
    model = start(tiny("qwen3-asr"), "1", language="en").model
    labels = model.example(SECOND, "<|audio|><|im_end|>", "")["labels"]
    assert int((labels >= 0).sum()) == len("<|audio|><|im_end|>") + 1
