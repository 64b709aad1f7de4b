"""The base class of the kinds that `AutoModelForCTC` loads."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PROCESSOR_MAPPING, AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

from ds_train import distributed
from ds_train.backends.huggingface.batches import PADDING_LABEL, Inputs
from ds_train.backends.huggingface.ctc import onnx_format
from ds_train.backends.huggingface.ctc.vocabulary import BLANK, CtcVocabulary, Symbols, fitted_symbols
from ds_train.backends.huggingface.kind import Kind, Loss
from ds_train.backends.huggingface.kind_files import has_tokenizer, read_part, require_tokenizer
from ds_train.backends.huggingface.recipes import TransformersSettings, of_resumed_run, parsed_quietly
from ds_train.checkpoint.weights import Weights
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.seeds import derive_seed
from ds_train.engine.optim.schedules import DECAYS
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.checks.vocabulary import Vocabulary
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce

VOCABULARY_KEY = "ctc_vocabulary"  # in the recipe, if the run's symbols are not the base model's

_BETAS = [0.7, 0.999]  # a short run gains from less momentum than Adam's usual 0.9
_NEW_ROW_DEVIATION = 0.02
# At the encoder's rate, new rows would take thousands of steps to be of use.
_EXTENDED_HEAD_RATE = 1e-3
_NEW_HEAD_RATE = 1e-2
_ENCODERS_DELAY = 0.2  # against a random head, the encoder would unlearn its features, and give only blanks


class Ctc(Kind):
    """A model with a CTC head. Its loss is the mean over utterances of the loss for each label."""

    auto_class = AutoModelForCTC
    head: ClassVar[str] = "lm_head"
    may_lack = ("lm_head.weight", "lm_head.bias", "masked_spec_embed")
    converters = MappingProxyType({"onnx": onnx_format.write})

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if VOCABULARY_KEY in recipe:
            self.module.get_submodule(self.head).requires_grad_(True)  # also under LoRA

    @abstractmethod
    def frames(self, input_length: int) -> int:
        """Return the number of frames that the head gives for features of this length."""

    @classmethod
    def base_tokenizer(cls, recipe: Recipe) -> tuple[Any, Symbols] | None:
        """Return the tokenizer of the recipe's model folder with the symbols of its head, or None if it has no head."""
        folder = Path(recipe["model_path"])
        config = cls.read_config(folder)
        names = config.architectures
        if not (any(name.endswith(("ForCTC", "ForMaskedLM")) for name in names) if names else has_tokenizer(folder)):
            return None
        require_tokenizer(folder)
        tokenizer = read_part("tokenizer", AutoTokenizer.from_pretrained, folder)
        return tokenizer, Symbols.of(tokenizer, config.vocab_size)

    @classmethod
    def fitted_to_data(cls, recipe: Recipe) -> Recipe:
        """Return the recipe with the run's own symbols, if it needs any. All ranks must call it."""
        with distributed.together():
            symbols = cls.symbols_of_run(recipe) if distributed.is_master() else None
        symbols = distributed.from_master(symbols)
        return without_keys(recipe, [VOCABULARY_KEY]) | ({VOCABULARY_KEY: symbols} if symbols else {})

    @classmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the defaults, in which a head with new rows learns faster, and a wholly new one also earlier."""
        defaults = super().defaults(recipe)
        defaults["dataset_conf"]["batch_size"] = 4
        defaults["optim_conf"]["betas"] = _BETAS
        has_usual_optimizer = recipe.get("optim", "adamw") in ("adam", "adamw") and "optim_groups" not in recipe
        if VOCABULARY_KEY in recipe and has_usual_optimizer:
            is_new = Symbols(**recipe[VOCABULARY_KEY]).is_new
            defaults["optim_groups"] = [{"match": cls.head, "lr": _NEW_HEAD_RATE if is_new else _EXTENDED_HEAD_RATE}]
            if is_new and recipe.get("scheduler", "linear") in DECAYS:
                defaults["scheduler_conf"] = {"delay_ratio": _ENCODERS_DELAY}
                defaults["optim_conf"]["lr"] /= 2  # the first gradients that reach the encoder are large
        return defaults

    def read_processor(self, config: Any) -> Any:
        """Return a processor with the run's tokenizer, and set the config's head and loss to suit it."""
        recipe, folder = self.recipe, self.folder
        self._base_symbols: Symbols | None
        tokenizer, self._base_symbols = self.base_tokenizer(recipe) or (None, None)
        symbols = Symbols(**recipe[VOCABULARY_KEY]) if VOCABULARY_KEY in recipe else self._base_symbols
        if symbols is None:
            raise UserError(
                f"{folder} has no CTC head, so it cannot transcribe. Train it first, with `ds-train train`."
            )
        if BLANK not in symbols.ids:
            raise UserError(f"the tokenizer in {folder} is of another model: the head has no row for its padding token")
        if VOCABULARY_KEY in recipe:
            tokenizer = symbols.tokenizer(like=tokenizer)
            config.bos_token_id = config.eos_token_id = None
        self._vocabulary = CtcVocabulary(symbols, tokenizer, self.settings.language)

        config.vocab_size, config.pad_token_id = len(symbols.symbols), symbols.ids[BLANK]
        config.ctc_loss_reduction = "mean"  # a sum could not be averaged over a step's batches
        extractor = read_part("feature extractor", AutoFeatureExtractor.from_pretrained, folder)
        return PROCESSOR_MAPPING[type(config)](feature_extractor=extractor, tokenizer=tokenizer)

    def completed(self, weights: Weights) -> Weights:
        """Return the weights with a head for the run's symbols."""
        return self._with_head(weights, self._base_symbols)

    def read_init_param(self, path: Path) -> Weights:
        """Return the file's weights, with a head for the run's symbols.

        The file's own symbols are those of the tokenizer beside it, or else those of `model`.
        """
        weights = super().read_init_param(path)
        theirs = self.symbols_beside(path) or self._base_symbols
        if theirs is None and f"{self.head}.weight" in weights:
            raise UserError(
                f"{path} has a CTC head, but no tokenizer is beside it. Give its folder as `model` instead."
            )
        return self._with_head(weights, theirs)

    def vocabularies(self) -> list[Vocabulary]:
        """Return the vocabulary, so that checks can measure how much text it loses."""
        return [self._vocabulary]

    def example(self, samples: np.ndarray, text: str, language: str) -> Inputs:
        """Return the features and the labels. Raise BadUtterance if the loss would be infinite."""
        inputs = self.features(samples)
        labels = self._vocabulary.labels(text)
        needed = len(labels) + sum(first == second for first, second in pairwise(labels))  # a blank parts two alike
        frames = self.frames(int(inputs["attention_mask"].sum()))
        if max(needed, 1) > frames:
            raise BadUtterance(f"the text is too long for its audio (CTC needs {needed} frames, and has {frames})")
        return inputs | {"labels": torch.tensor([labels or [PADDING_LABEL]])}

    def loss(self, forward: Callable[..., Any], /, **batch: Any) -> Loss:
        """Return the network's own CTC loss, which is a mean over the utterances."""
        return forward(**batch).loss, {}, len(batch["labels"])

    def decode(self, clips: Sequence[np.ndarray], languages: Sequence[str]) -> list[str]:
        """Return the clip's text, from the likeliest symbol of each frame."""
        (samples,) = clips
        logits = self.module(**self.on_device(self.features(samples))).logits
        return [self.tokenizer.decode(logits[0].argmax(-1).tolist())]

    @classmethod
    def symbols_of_run(cls, recipe: Recipe) -> dict[str, Any] | None:
        """Return the symbols with which a resumed run began, or those that a new run's training text needs."""
        settings = parsed_quietly(recipe)
        if stored := of_resumed_run(settings):
            return stored.get(VOCABULARY_KEY)
        announce("reading the training text")
        _, of_model = cls.base_tokenizer(recipe) or (None, None)
        of_file = cls.symbols_beside(Path(settings.init_param).expanduser()) if settings.init_param else None
        base, language = of_file or of_model, TransformersSettings.of(recipe).language
        symbols = fitted_symbols(base, lambda: _training_texts(settings), language) or base
        return asdict(symbols) if symbols and symbols != of_model else None

    @classmethod
    def symbols_beside(cls, weight_file: Path) -> Symbols | None:
        """Return the symbols of the tokenizer in a weight file's folder, or None if there is none."""
        found = cls.base_tokenizer({"model_path": weight_file.parent}) if has_tokenizer(weight_file.parent) else None
        return found[1] if found else None

    def _with_head(self, weights: Weights, theirs: Symbols | None) -> Weights:
        """Return the weights with a row for each of the run's symbols: the one of `theirs`, or else a random one."""
        ours = self._vocabulary.symbols
        names = [f"{self.head}.weight", f"{self.head}.bias"]
        if theirs and any(len(weights.get(name, ())) != len(theirs.symbols) for name in names):
            raise UserError(
                f"the weights have no {self.head} for the tokenizer's {len(theirs.symbols)} symbols. "
                "Give a folder that has the weights and their own tokenizer as `model`."
            )
        if theirs == ours:
            return weights

        generator = torch.Generator().manual_seed(derive_seed(self.settings.seed, "head"))
        shape = self.module.get_parameter(names[0]).shape
        head = [torch.randn(shape, generator=generator) * _NEW_ROW_DEVIATION, torch.zeros(len(ours.symbols))]
        their_rows = theirs.ids if theirs else {}
        for name, tensor in zip(names, head, strict=True) if theirs else ():
            tensor += weights[name].mean(dim=0)  # so a new symbol starts unlikely, whatever the scale of the logits
            for row, symbol in enumerate(ours.symbols):
                if (their_row := their_rows.get(symbol, their_rows.get(symbol.upper()))) is not None:
                    tensor[row] = weights[name][their_row]
        return weights | dict(zip(names, head, strict=True))


def _training_texts(settings: Settings) -> Iterator[str]:
    """Yield the transcript of every utterance in the training sets."""
    for path in settings.train_data_set_list:
        index = ManifestIndex(path, ReadOptions.of(settings.dataset_conf), reports=False)
        yield from (index[row].text for row in range(len(index)))
