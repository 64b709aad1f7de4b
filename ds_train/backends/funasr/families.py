"""A table of what differs between FunASR's model families, so that the training loop needs no special cases."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """The quirks of one model class and its subclasses. The defaults suit a model that has none."""

    dataset: str = "AudioDataset"  # the stock class that makes its batches
    dataset_settings: str = ""  # what else that class needs for this model
    batch_keys: tuple[str, ...] = ()  # keys that its forward needs, although its signature does not list them
    accepts_empty_targets: bool = False
    has_tags: bool = False  # each line starts with language, emotion, event and text-norm tags
    has_keyword_tokenizer: bool = False  # a second tokenizer, which knows only the keywords
    reads_llm_weights: bool = True  # False if the LLM's config and tokenizer are enough to build the model
    decodes_batches: bool = True
    decodes_chats: bool = False  # takes a whole conversation in place of audio
    wraps_audio_in_chat: bool = False  # takes audio, and makes a conversation of it with `generate_chatml`
    takes_prompt: bool = False  # its dataset reads `dataset_conf.prompt`, and its inference `prompt`
    runs_folders_code: bool = False  # FunASR loads it with transformers' `trust_remote_code`, whatever the recipe says
    rate_option: str = "fs"  # the argument of `inference` that gives the sample rate
    decode_options: dict[str, Any] = field(default_factory=dict)
    cannot_transcribe: str = ""  # the reason, if FunASR's own inference cannot
    loss_package: str = ""  # FunASR imports this package at the first batch, and exits if it is missing
    cannot_train: str = ""  # the reason, if FunASR's own forward cannot
    trains_on_own_dataset: bool = False  # `cannot_train` holds only for FunASR's datasets


def _without_loss(kind: str) -> Family:
    """Return the family of a model that cannot be trained, because FunASR gives it no loss."""
    return Family(cannot_train=f"it is {kind}, and FunASR gives it no training loss")


def _without_dataset(kind: str, labels: str) -> Family:
    """Return the family of a model that can be trained only with a user's own dataset class."""
    return Family(
        dataset="",
        cannot_train=f"it is {kind}, and none of FunASR's datasets gives it {labels}",
        trains_on_own_dataset=True,
    )


_ONE_AT_A_TIME = Family(decodes_batches=False)
_KEYWORD_SPOTTER = Family(
    accepts_empty_targets=True, cannot_transcribe="a keyword spotter detects keywords, and does not transcribe"
)
_WRAPPER_WITH_CODE = replace(_without_loss("a wrapper for decoding"), runs_folders_code=True)
_HOTWORD_KEYS = ("hotword_pad", "hotword_lengths")
_LLM_ON_PROMPTS = Family(dataset="AudioLLMVicunaDataset", decodes_batches=False, takes_prompt=True)
_LLM_ON_CHATS = Family(
    dataset="OpenAIDataset",
    dataset_settings="dataset_conf.index_ds=OpenAIIndexDSJsonl, on chat manifests",
    decodes_batches=False,
    decodes_chats=True,
    rate_option="audio_fs",
)
_FAMILIES = {
    "Transformer": Family(accepts_empty_targets=True),  # Conformer and both Branchformers descend from it
    "funasr.models.ctc.model.Transformer": Family(accepts_empty_targets=True, decodes_batches=False),  # model: CTC
    "Paraformer": Family(accepts_empty_targets=True),  # only if predictor_bias gives it an end token to predict
    "ContextualParaformer": Family(dataset="AudioDatasetHotword", batch_keys=_HOTWORD_KEYS, accepts_empty_targets=True),
    "SeacoParaformer": Family(
        dataset="AudioDatasetHotword",
        dataset_settings="dataset_conf.seaco_id, equal to model_conf.NO_BIAS",
        batch_keys=(*_HOTWORD_KEYS, "seaco_label_pad"),
    ),
    "ParaformerStreaming": Family(decodes_batches=False, decode_options={"is_final": True}),
    "SCAMA": Family(cannot_transcribe="FunASR's beam search for it does not run with any of FunASR's decoders"),
    "UniASR": _ONE_AT_A_TIME,
    "OpenAIWhisperModel": _ONE_AT_A_TIME,
    "Transducer": Family(decodes_batches=False, loss_package="warp_rnnt"),  # and BAT
    "LCBNet": Family(cannot_transcribe="it decodes only with the text of a slide beside the audio"),
    "MonotonicAligner": Family(cannot_transcribe="it finds the times of a given text, and does not transcribe"),
    "SenseVoiceSmall": Family(dataset="SenseVoiceCTCDataset", accepts_empty_targets=True, has_tags=True),
    "FsmnKWS": _KEYWORD_SPOTTER,
    "FsmnKWSMT": replace(_KEYWORD_SPOTTER, dataset="KwsMTDataset", has_keyword_tokenizer=True),
    "SanmKWS": _KEYWORD_SPOTTER,
    "FunASRNano": Family(
        dataset="FunASR",
        dataset_settings="dataset_conf.index_ds=FunASR, on chat manifests",
        batch_keys=("speech", "input_ids", "labels_ids", "fbank_beg", "fake_token_len"),
        reads_llm_weights=False,
        wraps_audio_in_chat=True,
        rate_option="audio_fs",
    ),
    "LLMASR": _LLM_ON_PROMPTS,
    "LLMASRNAR": replace(_LLM_ON_PROMPTS, dataset="AudioLLMDataset"),
    "LLMASRNARPrompt": replace(_LLM_ON_PROMPTS, dataset="AudioLLMNARDataset", batch_keys=("prompt_bos_length",)),
    "LLMASR2": _LLM_ON_CHATS,
    "LLMASR4": replace(_LLM_ON_CHATS, dataset="OpenAIDatasetMultiTurn", batch_keys=("fake_token_len",)),
    "FsmnVADStreaming": _without_loss("a voice activity detector"),
    "SileroVad": _without_loss("a voice activity detector"),
    "CAMPPlus": _without_loss("a speaker model"),
    "ERes2NetV2SV": _without_loss("a speaker model"),
    "Emotion2vec": _without_loss("an emotion model"),
    "FsmnKWSConvert": _without_loss("a converter of weights"),
    "FsmnKWSMTConvert": _without_loss("a converter of weights"),
    "GLMASR": _WRAPPER_WITH_CODE,
    "MossTranscribeDiarize": _WRAPPER_WITH_CODE,
    "Qwen3ASR": Family(
        cannot_train="it is a wrapper for decoding, and FunASR gives it no training loss. Qwen3-ASR is tuned from "
        "Hugging Face's format, as with ++model=Qwen/Qwen3-ASR-0.6B-hf"
    ),
    "QwenAudioWarp": _WRAPPER_WITH_CODE,
    "QwenAudioChatWarp": _WRAPPER_WITH_CODE,
    "WhisperWarp": Family(
        decodes_batches=False,
        cannot_train="FunASR's Whisper class does not return (loss, stats, weight). Whisper is tuned from Hugging "
        "Face's format, as with ++model=Whisper-large-v3",
    ),
    "CTTransformer": _without_dataset("a punctuation model", "punctuation labels"),
    "OpenAIWhisperLIDModel": _without_dataset("a language identifier", "language labels"),
}


def family_of(model_class: type) -> Family:
    """Return the family of a model class, or the default family if none is listed.

    A subclass belongs to its parent's family. Where FunASR uses a class name twice, the module decides.
    """
    for ancestor in model_class.__mro__:
        for name in (f"{ancestor.__module__}.{ancestor.__name__}", ancestor.__name__):
            if name in _FAMILIES:
                return _FAMILIES[name]
    return Family()
