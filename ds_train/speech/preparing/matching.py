"""Compares a text with a hypothesis letter by letter, without case, punctuation or spaces."""

import io
from array import array

import regex
from rapidfuzz.distance import Levenshtein

from ds_train.metrics.normalization import CHINESE_AND_JAPANESE, SOUTHEAST_ASIAN, words
from ds_train.speech.corpus.text_files import join_lines

_UNSPACED = CHINESE_AND_JAPANESE + SOUTHEAST_ASIAN
_TOKEN = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|\d|(?:[^\W\d_{_UNSPACED}]|(?<=\w)['’.-](?=[^\W\d{_UNSPACED}]))+")
_OPENING_MARKS = regex.compile(r"(?r)(?:[\p{Ps}\p{Pi}¿¡]\s*+|(?<=\s)\S++)*+$")  # matched from the end
_END_OF_A_SENTENCE = regex.compile(r"[\p{STerm}…:]\W*$")
_FULL_STOP = regex.compile(r"\p{STerm}")
_REPEATED = regex.compile(r"(.{1,80}?)\1{2,}")

_FULL_STOPS_A_LINE = 0.2
_SHORTEST_LOOP = 20  # letters
_MOST_LETTERS_A_SECOND = 35  # fast speech has about 20
_WEIGHT_OF_AGREEMENT = 0.7  # against a gap, for each letter


def letters_of(text: str) -> str:
    """Return a text as it is scored, without its spaces."""
    return "".join(words(text))


def similarity(first: str, second: str) -> float:
    """Return 1 minus the edit distance of two texts' letters, as a share of the longer. Two empty texts give 0."""
    return Levenshtein.normalized_similarity(first, second) if first or second else 0.0


def without_loops(letters: str, seconds: float) -> str:
    """Return a hypothesis's letters without long repetitions, and with no more than anyone can say in this time."""
    once = _REPEATED.sub(lambda match: match[1] if len(match[0]) >= _SHORTEST_LOOP else match[0], letters)
    return once[: round(_MOST_LETTERS_A_SECOND * max(seconds, 1))]


def longest_gap(text: str, hypothesis: str) -> float:
    """Return about how many letters in a row one of the two has and the other lacks, as when a sentence is missing.

    A few letters that agree by chance do not end such a stretch.
    """
    blocks = Levenshtein.opcodes(text, hypothesis)
    longest = 0.0
    for sign in (1, -1):
        run = 0.0
        for block in blocks:
            in_text, heard = block.src_end - block.src_start, block.dest_end - block.dest_start
            run += -_WEIGHT_OF_AGREEMENT * heard if block.tag == "equal" else sign * (in_text - heard)
            run = max(0.0, run)
            longest = max(longest, run)
    return longest


class Transcript:
    """A long text as a row of tokens, between which it may be cut.

    A token is a word, a digit, or one character of a script without spaces.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        # Without punctuation, a line is probably a sentence. A title's punctuation does not count.
        self._sentences_are_lines = len(_FULL_STOP.findall(text)) < _FULL_STOPS_A_LINE * text.count("\n")
        self.offsets = array("i", [0])  # where each token starts in `letters`
        self._cuts = array("i")  # where it starts in the text, with its opening marks
        letters = io.StringIO()
        end = 0
        for match in _TOKEN.finditer(text):
            if token := letters_of(match[0]):
                letters.write(token)
                self.offsets.append(letters.tell())
                self._cuts.append(self._cut_between(end, match.start()) if self._cuts else 0)
                end = match.end()
        self._cuts.append(len(text))
        self.letters = letters.getvalue()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def token_length(self) -> float:
        """The mean number of letters in a token."""
        return len(self.letters) / max(1, len(self))

    def letters_between(self, first: int, stop: int) -> str:
        """Return the letters of the tokens from `first` up to `stop`."""
        return self.letters[self.offsets[first] : self.offsets[stop]]

    def text_between(self, first: int, stop: int) -> str:
        """Return the tokens from `first` up to `stop` as they are written, with their punctuation, on one line."""
        return join_lines(self._text[self._cuts[first] : self._cuts[stop]].split("\n")) if stop > first else ""

    def ends_a_sentence(self, stop: int) -> bool:
        """Return whether the text starts or ends, or a sentence does, just before this token."""
        if stop in (0, len(self)):
            return True
        before = self._text[self._cuts[stop - 1] : self._cuts[stop]]
        return bool(_END_OF_A_SENTENCE.search(before)) or (self._sentences_are_lines and "\n" in before)

    def _cut_between(self, end: int, start: int) -> int:
        """Return where to cut among the spaces and marks between two tokens: before whatever opens the second."""
        opening = _OPENING_MARKS.search(self._text[end:start])
        assert opening is not None
        return end + opening.start()
