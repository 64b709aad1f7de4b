"""What differs between FunASR's model families. The loop knows none of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """The quirks of one model class and its subclasses. The defaults suit a model that has none."""

    accepts_empty_targets: bool = False
    has_tags: bool = False  # each line starts with language, emotion, event and text-norm tags
    reads_llm_weights: bool = True  # to build the model; if not, the LLM's config and tokenizer are enough
    decodes_batches: bool = True
    decodes_chats: bool = False  # takes a whole conversation in place of audio
    rate_option: str = "fs"  # how `inference` is told the rate of the samples that it is given
    decode_options: dict[str, Any] = field(default_factory=dict)
    cannot_transcribe: str = ""  # the reason, if it cannot


_KEYWORD_SPOTTER = Family(
    accepts_empty_targets=True, cannot_transcribe="a keyword spotter detects keywords, and does not transcribe"
)
_FAMILIES = {
    "Transformer": Family(accepts_empty_targets=True),  # Conformer and both Branchformers descend from it
    "Paraformer": Family(accepts_empty_targets=True),  # where predictor_bias gives it an end token to predict
    "SeacoParaformer": Family(),
    "ParaformerStreaming": Family(decodes_batches=False, decode_options={"is_final": True}),
    "SenseVoiceSmall": Family(accepts_empty_targets=True, has_tags=True),
    "FsmnKWS": _KEYWORD_SPOTTER,
    "FsmnKWSMT": _KEYWORD_SPOTTER,
    "SanmKWS": _KEYWORD_SPOTTER,
    "FunASRNano": Family(reads_llm_weights=False, rate_option="audio_fs"),
    "LLMASR": Family(decodes_batches=False),
    "LLMASR2": Family(decodes_batches=False, decodes_chats=True, rate_option="audio_fs"),
    "LLMASR4": Family(decodes_batches=False, decodes_chats=True, rate_option="audio_fs"),
}


def family_of(model_class: type) -> Family:
    """A user's subclass belongs to its parent's family."""
    for ancestor in model_class.__mro__:
        if ancestor.__name__ in _FAMILIES:
            return _FAMILIES[ancestor.__name__]
    return Family()
