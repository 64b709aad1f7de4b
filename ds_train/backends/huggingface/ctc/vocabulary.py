"""A CTC model's symbols: reads them from a tokenizer, fits them to a training text, and makes a tokenizer of them."""

import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from ds_train.backends.huggingface.ctc.spelling import MARKS_IN_WORDS, Spelling, commonest, count_characters
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted

# Tokenizers spell these three in several ways, and here they always have these names.
BLANK = "<pad>"
UNKNOWN = "<unk>"
SPACE = "|"

_MOST_SUBWORDS = 1024
_RAREST_SUBWORD = 20  # one that is rarer in the training text would hardly be learnt


@dataclass(frozen=True)
class Symbols:
    """What each row of a CTC head stands for: characters or, if there are `merges`, subwords."""

    symbols: list[str]
    merges: str | None = None  # byte-pair encoding's, with one pair on each line
    is_new: bool = field(default=False, compare=False)  # built from a training text, and not added to a model's own

    @classmethod
    def of(cls, tokenizer: Any, count: int) -> "Symbols":
        """Return the first `count` symbols of a tokenizer. Raise a UserError if it spells in another way."""
        names = {tokenizer.pad_token: BLANK, tokenizer.unk_token: UNKNOWN}
        merges = None
        if type(tokenizer) is transformers.Wav2Vec2CTCTokenizer:
            delimiter = tokenizer.word_delimiter_token
            names[delimiter if delimiter in tokenizer.encoder else " "] = SPACE
        elif isinstance(tokenizer, transformers.ParakeetTokenizer):
            merges = _merges_of(tokenizer.backend_tokenizer)
        else:
            raise UserError(f"ds-train cannot spell with a {type(tokenizer).__name__}, but only in letters or subwords")
        return cls(
            [names.get(token, token or UNKNOWN) for token in tokenizer.convert_ids_to_tokens(range(count))], merges
        )

    @property
    def ids(self) -> dict[str, int]:
        """The row of each symbol. Rows that a tokenizer lacks all count as unknown, and the first is used."""
        return {symbol: row for row, symbol in reversed(list(enumerate(self.symbols)))}

    def tokenizer(self, like: Any) -> Any:
        """Return a tokenizer of transformers that has these symbols, and writes in the case of the one they extend."""
        special = {"pad_token": BLANK, "unk_token": UNKNOWN}
        if self.merges is not None:
            pairs = [line.partition(" ")[::2] for line in self.merges.splitlines()]
            subwords = _subword_tokenizer(tokenizers.models.BPE(self.ids, pairs, unk_token=UNKNOWN))
            return transformers.ParakeetTokenizer(tokenizer_object=subwords, **special)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "vocab.json")
            path.write_text(json.dumps(self.ids))
            options = {
                "bos_token": None,
                "eos_token": None,
                "do_lower_case": not self.is_new and getattr(like, "do_lower_case", False),
            }
            return transformers.Wav2Vec2CTCTokenizer(str(path), **special, **options)


class CtcVocabulary:
    """Turns transcripts into labels. It is also a `Vocabulary`, so that checks can measure what it loses."""

    name = "the vocabulary"
    unknown = UNKNOWN
    is_partial = False
    advice_on_loss = "The vocabulary has the characters of the training text with which the run began."
    advice_on_splits = ""

    def __init__(self, symbols: Symbols, tokenizer: Any, language: str | None) -> None:
        self.symbols = symbols
        self._ids = symbols.ids
        self._tokenizer = tokenizer
        self._spelling = Spelling(symbols.symbols, language)

    def labels(self, text: str) -> list[int]:
        """Return the labels of a transcript, after it is fitted to the vocabulary."""
        fitted = self.wanted_text(text)
        if self.symbols.merges is not None:
            return self._tokenizer.encode(fitted, add_special_tokens=False)
        # Not through the tokenizer: with `do_lower_case`, it looks up capitals in a vocabulary that may have none.
        spelt = fitted.replace(" ", SPACE if SPACE in self._ids else "")
        labels = (self._ids.get(each, self._ids.get(UNKNOWN)) for each in spelt)
        return [label for label in labels if label is not None]

    def wanted_text(self, text: str) -> str:
        """Return the text in the vocabulary's case and punctuation."""
        return self._spelling.fit(text)

    def round_trip(self, text: str) -> str:
        """Return the text after encoding and decoding it."""
        return "".join(self.symbols.symbols[label] for label in self.labels(text)).replace(SPACE, " ")

    def split_words(self, text: str) -> set[str]:
        """Return no words, because none is meant to have a symbol of its own."""
        return set()


def fitted_symbols(base: Symbols | None, texts: Callable[[], Iterable[str]], language: str | None) -> Symbols | None:
    """Return the symbols that can spell the training texts, or None if the base model's can. Log what changes.

    Characters that the base model lacks are added to its own. If it lacks most of the text, or has no head (`base` is
    None), the symbols are those of the text alone.
    """
    counts, tags = count_characters(texts())
    spelling = Spelling(base.symbols if base else MARKS_IN_WORDS, language)
    fitted = spelling.fitted_counts(counts)
    new = sorted(fitted.keys() - spelling.characters)
    symbols = None
    if base is None or 2 * sum(fitted[each] for each in new) > fitted.total():
        spelling = Spelling(MARKS_IN_WORDS, language)
        symbols = _built_from_text(sorted(spelling.fitted_counts(counts)), base, map(spelling.fit, texts()))
        cause = "most of the text is in characters that the model lacks" if base else "the model has no CTC head"
        log.info(f"{cause}, so a vocabulary of {len(symbols.symbols):,} symbols is built from the training text")
    elif new:
        symbols = Symbols(list(dict.fromkeys([*base.symbols, UNKNOWN, *new])), base.merges)
        log.info(
            f"the vocabulary gains {counted(len(new), 'character')} of the training text: {commonest(fitted, new)}"
        )
    if changes := spelling.changes(counts, tags):
        log.info(f"the training text is fitted to the vocabulary: {'; '.join(changes)}")
    return symbols


def _built_from_text(characters: list[str], base: Symbols | None, texts: Iterable[str]) -> Symbols:
    """Return the text's characters, or its subwords for a model that has too few frames to spell letter by letter."""
    if not characters:
        raise UserError("the training transcripts have no letters to build a vocabulary from")
    if base is None or base.merges is None:
        return Symbols([BLANK, UNKNOWN, SPACE, *characters], is_new=True)
    subwords = _subword_tokenizer(tokenizers.models.BPE(unk_token=UNKNOWN))
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[BLANK, UNKNOWN], vocab_size=_MOST_SUBWORDS, min_frequency=_RAREST_SUBWORD, show_progress=False
    )
    subwords.train_from_iterator(texts, trainer)
    ids = subwords.get_vocab()
    return Symbols(sorted(ids, key=ids.__getitem__), _merges_of(subwords), is_new=True)


def _subword_tokenizer(model: Any) -> Any:
    """Return a tokenizer of the package `tokenizers` that marks the start of each word, as Parakeet's does."""
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    return tokenizer


def _merges_of(tokenizer: Any) -> str:
    """Return the merges of a tokenizer of the package `tokenizers`, with one pair on each line."""
    return "\n".join(map(" ".join, json.loads(tokenizer.to_str())["model"].get("merges", [])))
