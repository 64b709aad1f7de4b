"""Errors that are reported as a message and an exit code, without a traceback."""

import difflib
from collections.abc import Iterable

from ds_train.utils.redaction import redacted

NEEDS_FUNASR = "FunASR recipes need the extra `funasr`: pip install 'funasr>=1.4.16,<1.5' kaldi-native-fbank"

_MAX_QUOTED_LENGTH = 400


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    status = 1  # the command's exit code


class UserError(RunError):
    """A mistake in the settings or the data."""

    status = 2


class RankError(RunError):
    """An error that only one rank knows of. That rank prints it, where other errors are printed by rank 0."""


def closest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Return the known name that `name` is probably a misspelling of, or None."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    if not matches:
        return None
    return by_lowercase[matches[0]]


def unknown_name_error(setting: str, name: object, known: Iterable[str]) -> UserError:
    """Return the error for a setting whose value is not a known name. It suggests one, or lists them all."""
    names = sorted(known)
    match = closest(str(name), names, cutoff=0.7)
    problem = f"{setting}={name} is not known."
    if match:
        return UserError(f"{problem} Did you mean {match}?")
    return UserError(f"{problem} Known: {', '.join(names)}.")


def one_line(error: BaseException) -> str:
    """Return an error as one short line without secrets, to quote in a message of ours.

    The line starts with the error's class name, unless the error is a `RunError`.
    """
    text = " ".join(str(error).split())
    text = redacted(text)[:_MAX_QUOTED_LENGTH]  # in this order, since half a secret would not be recognised
    if isinstance(error, RunError):
        return text
    return f"{type(error).__name__}: {text}"
