"""Keeps secrets, such as passwords, tokens and signed URLs, out of logs and saved files.

Settings pass through `redacted`, which drops secrets by their names. Results pass through `masked`, which drops
nothing, because the names in them are the user's data: a label may well be called `reset_password`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_MASK = "***"

# A setting's name is cut into words, and read together with its section's: `wandb.key`, `clientSecret`, `X-Auth`.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_NAME_OF_A_SECRET = re.compile(
    r".*\b(password|passwd|pwd|secret|credential|auth|authorization|apikey)s?"
    r"|.*\b(api|access|secret|private|wandb) key(s| id)?"
    r"|.*\b(wandb|hf|hub|modelscope|auth|access|api) tokens?"
)
# Any other token is a key to some service, or else a word of a vocabulary. Only a key is long and has digits.
_NAME_OF_A_TOKEN = re.compile(r".*\btoken")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[^\s<>\[\]]{10,}", re.ASCII)
# The names within these settings are the user's labels and paths, such as a validation set called `auth`.
_WITHIN_DATA_SETS = re.compile(r"\+*(train|valid)_data_set_list\.")
_SHORTEST_SECRET_IN_TEXT = 6  # a shorter one would also match ordinary words and numbers

_URL_AFTER_SCHEME = re.compile(r"://[^\s\"<>]+")
# People paste passwords that hold a slash. What follows the colon is then no port.
_USER_AND_PASSWORD = re.compile(r"^://([^/?#@:]*:(?!\d*[/?#]).*|[^/?#]*)@")
_QUERY = re.compile(r"\?.+|#.*=.*")
# An error about a connection quotes the URL without its host.
_PATH_WITH_QUERY = re.compile(r"(?<![^\s'\"(])(/[^\s?]*)\?[^\s=]+=[^\s'\"]*")

_known_secrets: set[str] = set()


def remember_secrets(settings: Any) -> None:
    """Note the secret values in these nested settings, so that they are masked in any text from now on.

    Values shorter than `_SHORTEST_SECRET_IN_TEXT` are not noted.
    """
    for _, value in _find_secrets(settings):
        _known_secrets.update(text for text in _texts_in(value) if len(text) >= _SHORTEST_SECRET_IN_TEXT)


def secret_settings(settings: Any) -> list[str]:
    """Return the dotted names of the settings that are secrets, which `redacted` leaves out."""
    return [name for name, _ in _find_secrets(settings)]


def remember_secrets_in_arguments(words: Iterable[str]) -> None:
    """Note the secrets in command-line overrides, such as `++train_conf.wandb_token=...`.

    An error may quote an override before it has been parsed.
    """
    for word in words:
        dotted_name, _, value = word.partition("=")
        remember_secrets({dotted_name: value.strip("'\"")})


def has_secret(text: str) -> bool:
    """Return whether the text holds a known secret, or a URL with a password or a query."""
    return _redacted_text(text) != text


def redacted(value: Any, section: str = "") -> Any:
    """Return a copy of a text or of nested settings, without secret settings and URLs' passwords and queries."""
    if isinstance(value, str):
        return _redacted_text(value)
    if isinstance(value, list | tuple):
        return [redacted(item, section) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        name = f"{section}{key}"
        if not _is_secret(name, item):
            kept[redacted(key)] = redacted(item, f"{name}.")
    return kept


def masked(value: Any) -> Any:
    """Return a copy of nested results in whose texts known secrets and URLs are masked. No entry is dropped."""
    if isinstance(value, str):
        return _redacted_text(value)
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    if isinstance(value, Mapping):
        return {masked(key): masked(item) for key, item in value.items()}
    return value


def _find_secrets(value: Any, section: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each secret in nested settings."""
    if isinstance(value, list):
        for item in value:
            yield from _find_secrets(item, section)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            name = f"{section}{key}"
            if _is_secret(name, item):
                yield name, item
            else:
                yield from _find_secrets(item, f"{name}.")


def _is_secret(dotted_name: str, value: object) -> bool:
    """Return whether a setting holds a secret, judging by its name and its value."""
    if value is None or isinstance(value, bool | float) or _WITHIN_DATA_SETS.match(dotted_name):
        return False
    words = " ".join(_WORD.findall(dotted_name)).lower()
    if _NAME_OF_A_SECRET.fullmatch(words):
        return True
    return bool(_NAME_OF_A_TOKEN.fullmatch(words) and isinstance(value, str) and _LOOKS_LIKE_A_KEY.fullmatch(value))


def _texts_in(value: Any) -> list[str]:
    """Return a secret setting's values as texts.

    A section such as `auth: {user: ...}` gives none, because its values may be ordinary words.
    """
    if isinstance(value, Mapping):
        return []
    if isinstance(value, list):
        return [str(item) for item in value]
    return [str(value)]


def _redacted_text(text: str) -> str:
    """Mask the known secrets, and URLs' passwords and queries, in a text."""
    for secret in sorted(_known_secrets, key=len, reverse=True):  # one may be part of another
        text = text.replace(secret, _MASK)
    text = _URL_AFTER_SCHEME.sub(_redacted_url, text)
    return _PATH_WITH_QUERY.sub(rf"\1?{_MASK}", text)


def _redacted_url(match: re.Match[str]) -> str:
    """Return a matched URL with its user, password and query masked."""
    without_password = _USER_AND_PASSWORD.sub(f"://{_MASK}@", match.group())
    return _QUERY.sub(f"?{_MASK}", without_password)
