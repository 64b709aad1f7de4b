"""Errors that are reported as a message and an exit status, without a traceback."""

import difflib
from collections.abc import Iterable

NEEDS_FUNASR = "FunASR recipes need the extra `funasr`: pip install 'funasr>=1.4.16,<1.5' kaldi-native-fbank"


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    status = 1


class UserError(RunError):
    """A mistake in the settings or the data."""

    status = 2


class RankError(RunError):
    """Something went wrong on this rank alone, so it reports the error itself."""


def closest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def unknown_name(setting: str, name: object, known: Iterable[str]) -> UserError:
    names = sorted(known)
    match = closest(str(name), names, cutoff=0.7)
    advice = f"Did you mean {match}?" if match else f"Known: {', '.join(names)}."
    return UserError(f"{setting}={name} is not known. {advice}")


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, RunError) else f"{type(error).__name__}: {text}"
