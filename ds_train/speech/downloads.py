"""Downloads audio, and tries again after a failure that may pass."""

import io
import time
from collections import Counter
from typing import BinaryIO
from urllib.parse import urlsplit

import requests

_MAX_BYTES = 2**30
_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 1, 2)
_LONGEST_PAUSE_SECONDS = 30
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PASSING_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
# A host that is down would cost seconds for each of its files, so after this many it gets one try until it answers.
_FAILURES_OF_A_DEAD_HOST = 3

_failures_in_a_row: Counter[str] = Counter()


def download(url: str) -> BinaryIO:
    """Return the file at a URL. Raise `requests.RequestException` or `ValueError` if it cannot be had."""
    host = urlsplit(url).netloc
    pauses = list(_PAUSES_SECONDS) if _failures_in_a_row[host] < _FAILURES_OF_A_DEAD_HOST else []
    while True:
        try:
            content = _get(url)
        except requests.RequestException as error:
            if not _may_pass(error):
                raise
            if not pauses:
                _failures_in_a_row[host] += 1
                raise
            time.sleep(max(pauses.pop(0), _pause_asked_for(error)))
        else:
            _failures_in_a_row[host] = 0
            return content


def _get(url: str) -> BinaryIO:
    """urllib3's own retries do not cover a connection that breaks within the body."""
    content = io.BytesIO()
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        for block in response.iter_content(2**20):
            content.write(block)
            if content.tell() > _MAX_BYTES:
                raise ValueError("the audio is larger than the limit of 1 GB for a URL")
    content.seek(0)
    return content


def _may_pass(error: requests.RequestException) -> bool:
    if error.response is not None:
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, _PASSING_ERRORS) and not isinstance(error, requests.exceptions.SSLError)


def _pause_asked_for(error: requests.RequestException) -> float:
    seconds = "" if error.response is None else error.response.headers.get("Retry-After", "")
    return min(float(seconds), _LONGEST_PAUSE_SECONDS) if seconds.isdecimal() else 0
