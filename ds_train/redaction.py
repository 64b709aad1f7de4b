"""The one place that knows what a secret looks like. Whatever is printed or written passes through `redacted`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_MASK = "***"

_NAME_OF_A_SECRET = re.compile(
    r"(.*_)?(password|passwd|secret|credentials?|authorization|(api|access|secret|private|wandb)_?key(_id)?)"
    r"|(.*_)?(wandb|hf|hub|modelscope|auth|access|api)_?token"
)
# Any other `*_token` is a key to some service or a word of a vocabulary. Its name and its value tell which.
_NAME_OF_A_TOKEN = re.compile(r"(.*_)?token")
_NAME_OF_A_WORD = re.compile(r"(.*_)?(bos|eos|sos|pad|unk|blank|sep|cls|mask|start|end|stop)_token")
_LOOKS_LIKE_A_KEY = re.compile(r"[\w.+/=:-]{8,}", re.ASCII)
_SHORTEST_SECRET_IN_TEXT = 6  # a shorter one would also match ordinary words and numbers

_URL_AFTER_SCHEME = re.compile(r"://[^\s\"<>]+")
_USER_AND_PASSWORD = re.compile(r"^://[^/?#]*@")
_QUERY = re.compile(r"\?.+|#.*=.*")
# An error about a connection quotes the URL without its host.
_PATH_WITH_QUERY = re.compile(r"(?<![^\s'\"(])(/[^\s?]*)\?[^\s=]+=[^\s'\"]*")

_known_secrets: set[str] = set()


def remember_secrets(settings: Any) -> None:
    """From now on, the secret values in these nested settings are hidden in any text."""
    if isinstance(settings, list):
        for item in settings:
            remember_secrets(item)
    if not isinstance(settings, Mapping):
        return
    for name, value in settings.items():
        if not _is_secret(name, value):
            remember_secrets(value)
        elif len(str(value)) >= _SHORTEST_SECRET_IN_TEXT:
            _known_secrets.add(str(value))


def remember_secrets_in_arguments(words: Iterable[str]) -> None:
    """For overrides such as `++train_conf.wandb_token=...`, which an error may quote before they are parsed."""
    for word in words:
        dotted_name, _, value = word.partition("=")
        name = dotted_name.lstrip("+~-").split(".")[-1]
        remember_secrets({name: value.strip("'\"")})


def has_secret(text: str) -> bool:
    return _redacted_text(text) != text


def redacted(value: Any) -> Any:
    """A copy of a text, or of nested settings, without secret settings and without URLs' passwords and queries."""
    if isinstance(value, str):
        return _redacted_text(value)
    if isinstance(value, Mapping):
        return {redacted(name): redacted(item) for name, item in value.items() if not _is_secret(name, item)}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return value


def _is_secret(name: object, value: object) -> bool:
    if value is None or isinstance(value, bool | float):
        return False
    plain_name = str(name).lower().replace("-", "_")
    if _NAME_OF_A_SECRET.fullmatch(plain_name):
        return True
    may_be_a_key = _NAME_OF_A_TOKEN.fullmatch(plain_name) and not _NAME_OF_A_WORD.fullmatch(plain_name)
    return bool(may_be_a_key and isinstance(value, str) and _LOOKS_LIKE_A_KEY.fullmatch(value))


def _redacted_text(text: str) -> str:
    for secret in sorted(_known_secrets, key=len, reverse=True):  # one may be part of another
        text = text.replace(secret, _MASK)
    text = _URL_AFTER_SCHEME.sub(_redacted_url, text)
    return _PATH_WITH_QUERY.sub(rf"\1?{_MASK}", text)


def _redacted_url(match: re.Match[str]) -> str:
    without_password = _USER_AND_PASSWORD.sub(f"://{_MASK}@", match.group())
    return _QUERY.sub(f"?{_MASK}", without_password)
