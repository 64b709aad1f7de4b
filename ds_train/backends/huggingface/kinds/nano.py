"""Fun-ASR-Nano in the format of transformers."""

from typing import Any

from transformers import AutoTokenizer

from ds_train.backends.huggingface import internals
from ds_train.backends.huggingface.kind_files import read_part, require_tokenizer
from ds_train.backends.huggingface.kinds.llm import SpeechLlm


class Nano(SpeechLlm):
    """Fun-ASR-Nano. Its features are computed by our filterbank, because transformers would need torchaudio."""

    model_types = ("fun_asr_nano",)

    def read_processor(self, config: Any) -> Any:
        """Return the processor, with a feature extractor that needs no torchaudio."""
        from transformers import FunAsrNanoProcessor  # older versions lack it, and still train the other kinds

        folder = self.folder
        require_tokenizer(folder)
        extractor = read_part("feature extractor", internals.nano_feature_extractor().from_pretrained, folder)
        tokenizer = read_part("tokenizer", AutoTokenizer.from_pretrained, folder)
        stored, _ = read_part("processor", FunAsrNanoProcessor.get_processor_dict, folder)
        options = {key: stored[key] for key in ("chat_template", "audio_token") if key in stored}
        return FunAsrNanoProcessor(extractor, tokenizer, **options)
