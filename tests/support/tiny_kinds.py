"""Tiny random models of the kinds that transformers has besides Whisper, and what stock transformers makes of them."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import soundfile
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.runs import SEED

CTC = ("wav2vec2", "hubert", "wavlm", "w2v-bert", "parakeet", "mms", "unispeech", "unispeech-sat")
LLM = ("qwen3-asr", "nano", "glmasr")
ALL = (*CTC, "moonshine", *LLM)
SYMBOLS = ("<pad>", "<s>", "</s>", "<unk>", "|", *"12345", *"ABCZ'")
MMS_SYMBOLS = {"eng": SYMBOLS, "fra": ("<pad>", "<s>", "</s>", "<unk>", "|", *"54321é")}
MMS_SYMBOLS |= {"srp-script_latin": SYMBOLS, "srp-script_cyrillic": SYMBOLS}

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_CHAT = """\
{%- for message in messages -%}
<|im_start|>{{ message.role + "\\n" }}
{%- for part in message.content -%}
{%- if part.type == "audio" -%}<|audio|>{%- else -%}{{ part[part.type] }}{%- endif -%}
{%- endfor -%}
<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}<|im_start|>{{ "assistant\\n" }}{%- endif -%}"""


def write(kind, folder, noisy=False, **config):
    """Write a model with its processor. It has no dropout or masking, unless it is `noisy`."""
    import transformers

    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    make = {"parakeet": _parakeet, "moonshine": _moonshine} | dict.fromkeys(LLM, _llm)
    auto_class, model_config, processor = make.get(kind, _wav2vec2)(transformers, kind, folder)
    for section in (model_config, *(getattr(model_config, name) for name in model_config.sub_configs)):
        for key in vars(section):
            if not noisy and ("dropout" in key or key.endswith("_prob")):
                setattr(section, key, 0.0)
    model_config.update(config)
    model = auto_class.from_config(model_config)
    for name, parameter in model.named_parameters():  # or a norm, a bias or an adapter that is misplaced may not show
        if parameter.dim() == 1 or "adapter_layer" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if kind == "mms":
        _write_adapters(model, folder)
    return folder


def _wav2vec2(transformers, kind, folder):
    by_language = {name: {each: row for row, each in enumerate(symbols)} for name, symbols in MMS_SYMBOLS.items()}
    (folder / "vocab.json").write_text(json.dumps(by_language if kind == "mms" else by_language["eng"]))
    language = {"target_lang": "eng"} if kind == "mms" else {}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **language)
    values = _SIZES | {"vocab_size": len(SYMBOLS), "pad_token_id": 0}
    if kind == "w2v-bert":
        config = transformers.Wav2Vec2BertConfig(**values, conv_depthwise_kernel_size=3)
        processor = transformers.Wav2Vec2BertProcessor(transformers.SeamlessM4TFeatureExtractor(), tokenizer)
        return transformers.AutoModelForCTC, config, processor

    values |= {"conv_dim": (8, 8, 8), "conv_kernel": (10, 8, 8), "conv_stride": (5, 8, 8)}
    values |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    if kind == "mms":
        values |= {"adapter_attn_dim": 4, "do_stable_layer_norm": True, "feat_extract_norm": "layer"}
    config = transformers.AutoConfig.for_model("wav2vec2" if kind == "mms" else kind, **values)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=kind == "mms")
    return transformers.AutoModelForCTC, config, transformers.Wav2Vec2Processor(extractor, tokenizer)


def _write_adapters(model, folder):
    for name, symbols in MMS_SYMBOLS.items():
        tensors = {key: 0.1 * torch.randn_like(each) for key, each in model.state_dict().items() if "adapter" in key}
        tensors |= {"lm_head.weight": 0.1 * torch.randn(len(symbols), 32), "lm_head.bias": torch.zeros(len(symbols))}
        safetensors.torch.save_file(tensors, folder / f"adapter.{name}.safetensors")


def _parakeet(transformers, kind, folder):
    pieces = ["<unk>", "▁", *"12345abc", "▁1", "23"]
    subwords = Tokenizer(models.BPE({each: row for row, each in enumerate(pieces)}, [("▁", "1"), ("2", "3")]))
    subwords.pre_tokenizer, subwords.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=subwords, unk_token="<unk>", pad_token="<pad>")
    encoder = _SIZES | {"subsampling_factor": 4, "subsampling_conv_channels": 4, "conv_kernel_size": 3}
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(pieces) + 1, pad_token_id=len(pieces), encoder_config=encoder
    )
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(), tokenizer)
    return transformers.AutoModelForCTC, config, processor


def _byte_tokenizer(transformers, **special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return transformers.Qwen2Tokenizer(vocab={each: row for row, each in enumerate(alphabet)}, merges=[], **special)


def _moonshine(transformers, kind, folder):
    tokenizer = _byte_tokenizer(transformers, bos_token="<s>")
    ids = {"bos_token_id": tokenizer.bos_token_id, "decoder_start_token_id": tokenizer.bos_token_id}
    ids |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    layers = {
        f"{side}_num_{name}": 2 for side in ("encoder", "decoder") for name in ("hidden_layers", "attention_heads")
    }
    config = transformers.MoonshineConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=48, max_position_embeddings=16, **layers, **ids
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return transformers.AutoModelForSpeechSeq2Seq, config, transformers.Wav2Vec2Processor(extractor, tokenizer)


def _llm(transformers, kind, folder):
    audio = {"audio_token": "<|audio|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    tokenizer = _byte_tokenizer(transformers, eos_token="<|im_end|>", extra_special_tokens=audio)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<asr_text>"])
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _SIZES | ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    shared = {"text_config": text, "audio_token_id": tokenizer.audio_token_id}
    if kind == "qwen3-asr":
        encoder = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
        encoder |= {"output_dim": 32, "downsample_hidden_size": 4}
        config = transformers.Qwen3ASRConfig(audio_config=encoder, **shared, **ids)
        processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), tokenizer, _CHAT)
    elif kind == "nano":
        encoder = _SIZES | {"num_timestamp_prediction_layers": 1}
        adaptor = _SIZES | {"intermediate_size": 8, "projector_hidden_size": 16, "num_hidden_layers": 1}
        config = transformers.FunAsrNanoConfig(audio_config=encoder, adaptor_config=adaptor, **shared)
        processor = transformers.FunAsrNanoProcessor(stock_nano_features()(), tokenizer, _CHAT, "<|audio|>")
    else:
        config = transformers.GlmAsrConfig(audio_config=_SIZES | {"intermediate_size": 128}, **shared)
        extractor = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=4)
        processor = transformers.GlmAsrProcessor(extractor, tokenizer, _CHAT, "<|audio|>")
    return transformers.AutoModelForMultimodalLM, config, processor


def stock_nano_features():
    """Let transformers load Nano's feature extractor. torchaudio's wheels need CUDA, so Kaldi's code stands in."""
    import transformers

    module = importlib.import_module("transformers.models.fun_asr_nano.feature_extraction_fun_asr_nano")
    module.torchaudio = SimpleNamespace(compliance=SimpleNamespace(kaldi=SimpleNamespace(fbank=_kaldi_fbank)))
    for package in (transformers, transformers.models.fun_asr_nano):
        package.FunAsrNanoFeatureExtractor = module.FunAsrNanoFeatureExtractor
    return module.FunAsrNanoFeatureExtractor


def _kaldi_fbank(waveform, num_mel_bins, window_type, sample_frequency, **_):
    import kaldi_native_fbank

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, window_type, num_mel_bins
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(sample_frequency, waveform[0].tolist())
    return torch.stack([torch.from_numpy(fbank.get_frame(row).copy()) for row in range(fbank.num_frames_ready)])


def tune(model, corpus, output, *overrides, train="train.jsonl", val="val.jsonl", language="en"):
    """Return a command that tunes the model for one epoch."""
    sets = (f"++train_data_set_list={corpus / train}", f"++valid_data_set_list={corpus / val}")
    settings = (f"++output_dir={output}", f"++seed={SEED}", f"++language={language}", "++dataset_conf.num_workers=0")
    return (f"++model={model}", *sets, *settings, "++train_conf.max_epoch=1", *overrides)


def load(kind, folder, **options):
    """Return the model and the processor, as stock transformers loads them."""
    import transformers

    if kind == "nano":
        stock_nano_features()
    auto_class = transformers.AutoModelForCTC if kind in CTC else transformers.AutoModelForSpeechSeq2Seq
    auto_class = transformers.AutoModelForMultimodalLM if kind in LLM else auto_class
    language = {key: value for key, value in options.items() if key == "target_lang"}
    model = auto_class.from_pretrained(folder, ignore_mismatched_sizes=bool(language), **options)
    return model, transformers.AutoProcessor.from_pretrained(folder, **language)


def state_dict(kind, folder, **options):
    return load(kind, folder, **options)[0].state_dict()


def samples_of(row):
    return soundfile.read(row["source"], dtype="float32")[0]


def loss(kind, model, processor, rows):
    """Return the mean loss of a batch from the stock model's own forward, and what it is a mean over."""
    clips, texts = [samples_of(row) for row in rows], [row["target"] for row in rows]
    if kind in LLM:
        each = [_llm_loss(kind, model, processor, *pair) for pair in zip(clips, texts, strict=True)]
        count = sum(count for _, count in each)
        return sum(mean * count for mean, count in each) / count, count
    if kind in CTC and kind != "parakeet" and len(rows) > 1:  # a clip alone, as it will be decoded
        return sum(loss(kind, model, processor, [row])[0] for row in rows) / len(rows), len(rows)

    inputs = processor.feature_extractor(clips, sampling_rate=16000, padding=True, return_tensors="pt")
    texts = [text + processor.tokenizer.eos_token for text in texts] if kind == "moonshine" else texts
    encoded = processor.tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
    model.config.ctc_loss_reduction = "mean"
    return model(**inputs, labels=labels).loss, len(rows) if kind in CTC else int(encoded.attention_mask.sum())


def _llm_loss(kind, model, processor, clip, text):
    language = {"language": "en"} if kind in ("qwen3-asr", "nano") else {}
    (request,) = processor.apply_transcription_request([clip], tokenize=False, **language)
    inputs = processor(text=[f"{request}{text}<|im_end|>"], audio=[clip], output_labels=True)
    inputs["labels"][:, : processor(text=[request], audio=[clip])["input_ids"].shape[1]] = -100
    return model(**inputs).loss, int((inputs["labels"] != -100).sum())


def transcribe(kind, folder, rows, **options):
    """Return what `pipeline`, or for an LLM `generate`, makes of each row."""
    import transformers

    if kind not in LLM:
        pipeline = transformers.pipeline("automatic-speech-recognition", model=str(folder), **options)
        return [pipeline(samples_of(row))["text"] for row in rows]
    model, processor = load(kind, folder)
    texts = []
    for row in rows:
        language = {"language": "en"} if kind in ("qwen3-asr", "nano") else {}
        inputs = processor.apply_transcription_request(samples_of(row), **language)
        answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        texts.append(processor.decode(answer, skip_special_tokens=True))
    return texts
