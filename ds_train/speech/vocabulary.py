"""How much of some transcripts a model's tokenizer cannot express."""

from collections import Counter
from dataclasses import dataclass

_EXAMPLES = 8


@dataclass(frozen=True)
class UnknownTokens:
    """The tokens that become <unk>, as a back end counts them. Its text is a line for the user."""

    counts: Counter[str]
    total: int  # of all tokens, known or not

    @property
    def rate(self) -> float:
        return self.counts.total() / max(1, self.total)

    def __str__(self) -> str:
        text = f"{self.rate:.1%} of the target tokens become <unk>"
        if self.counts:
            examples = [f"{token!r} ({count})" for token, count in self.counts.most_common(_EXAMPLES)]
            text += f"; commonest: {', '.join(examples)}"
        return text
