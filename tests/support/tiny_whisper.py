"""A tiny random Whisper in the format of transformers, and what stock transformers makes of a corpus with it."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import soundfile
import torch
from tokenizers import pre_tokenizers

from tests.support.runs import SEED, json_lines

MAX_LABELS = 24
PLAIN_SGD = ("++optim=sgd", "++optim_conf={lr:0.05,momentum:0.9}", "++scheduler=null")
WITHOUT_DECODING = "++train_conf.avg_keep_nbest_models_type=loss"
NO_TIMESTAMPS = {"suppress_tokens": list(range(267, 418))}
OPENAI_WHISPER = Path(sys.prefix) / "openai_whisper"  # installed by `make test-matrix`
_PROMPT = "startoftranscript en zh de translate transcribe startoflm startofprev nospeech notimestamps".split()


def write(folder, seconds=3, multilingual=True, max_labels=MAX_LABELS, mels=80):
    """Write the model and its processor. `seconds` is the length of its window."""
    import transformers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in _PROMPT]})
    tokenizer.add_tokens([f"<|{number / 50:.2f}|>" for number in range(50 * seconds + 1)])
    ids = tokenizer.get_vocab()
    end = ids["<|endoftext|>"]
    special = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    special["decoder_start_token_id"] = ids["<|startoftranscript|>"]

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        num_mel_bins=mels,
        max_source_positions=50 * seconds,
        max_target_positions=max_labels,
        init_std=0.1,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **special,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    # Like a real Whisper, it must not write timestamps unless it is asked to. After each pair of them, `generate`
    # goes over the same window again, and random ones make that about 70 passes.
    model.get_output_embeddings().weight.data[ids["<|0.00|>"] :] *= 0.1
    prompt = {"is_multilingual": multilingual, "no_timestamps_token_id": ids["<|notimestamps|>"]}
    if multilingual:
        prompt["lang_to_id"] = {tag: ids[tag] for tag in ("<|en|>", "<|zh|>", "<|de|>")}
        prompt["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    model.generation_config = transformers.GenerationConfig(max_length=max_labels, **special, **prompt)
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels, chunk_length=seconds)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def edited_copy(model, folder, **files):
    """Copy a model, and lay values over its JSON files, as in `config={...}`. A value of None removes its key."""
    shutil.copytree(model, folder)
    for name, changes in files.items():
        path = folder / f"{name}.json"
        values = (json.loads(path.read_text()) if path.exists() else {}) | changes
        path.write_text(json.dumps({key: value for key, value in values.items() if changes.get(key, 0) is not None}))
    return folder


def tune(model, corpus, output, *overrides, train="train.jsonl", val="val.jsonl", language="en", pack=False):
    """Return a command that tunes the model. Without `pack`, a plain loop over the utterances trains alike."""
    sets = (f"++train_data_set_list={corpus / train}", f"++valid_data_set_list={corpus / val}")
    settings = (f"++output_dir={output}", f"++seed={SEED}", f"++language={language}", "++dataset_conf.num_workers=0")
    packing = () if pack else ("++dataset_conf.pack=false",)
    return (f"++model={model}", *sets, *settings, *packing, "++train_conf.max_epoch=1", *overrides)


def with_openai_whisper(function, *args, **kwargs):
    """Call a function in a test's process, with FunASR's Whisper class, which needs openai-whisper."""
    sys.path.insert(0, str(OPENAI_WHISPER))
    importlib.import_module("funasr.models.whisper.model")  # the fork server's own attempt has failed
    return function(*args, **kwargs)


def load(folder):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    return WhisperForConditionalGeneration.from_pretrained(folder), WhisperProcessor.from_pretrained(folder)


def state_dict(folder):
    return load(folder)[0].state_dict()


def features(processor, rows, **options):
    clips = [soundfile.read(row["source"], dtype="float32")[0] for row in rows]
    return processor.feature_extractor(clips, sampling_rate=16000, return_tensors="pt", **options)


def batch(processor, rows, prompt="<|{language}|><|transcribe|><|notimestamps|>"):
    """The labels are spelt out as text, and left to the tokenizer."""
    texts = [f"{prompt.format(language=row.get('language', 'en'))} {row['target']}<|endoftext|>" for row in rows]
    encoded = processor.tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
    return {"input_features": features(processor, rows).input_features, "labels": labels}


def loss(folder, rows, **options):
    model, processor = load(folder)
    return model(**batch(processor, rows, **options)).loss.item()


def logits(folder, rows):
    model, processor = load(folder)
    return model(**batch(processor, rows)).logits.detach()


def transcribe(folder, manifest):
    model, processor = load(folder)
    tokens = model.generate(features(processor, json_lines(manifest)).input_features, language="en", task="transcribe")
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
