"""Counts operator launches, host syncs and collectives, by the line of code that caused them."""

import ctypes
import sys
from collections import Counter
from contextlib import contextmanager

_OWNERS = ("funasr", "deepspeed", "ds_train", "transformers")

# Keyed by (kind, operator, package, "file:line"). None while nothing is counted.
_events = None


def start():
    global _events
    _events = Counter()
    _set_reporter(_note_from_native)


def stop():
    """Returns the events since `start`."""
    global _events
    _set_reporter(None)
    events = _events
    _events = None
    return events


def _set_reporter(function):
    # Not at the top: pytest's own process imports this module, and has no simulated device.
    from tests.support.simulated_cuda.binding import native

    native.simulated_set_reporter(function)


def is_on():
    return _events is not None


def note(kind, operator):
    if is_on():
        _events[(kind, operator, *_call_site())] += 1


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _note_from_native(kind, operator):
    note(kind.decode(), operator.decode())


def _call_site():
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        for owner in _OWNERS:
            if f"/{owner}/" in path and "/tests/" not in path:
                file = path.rpartition(f"/{owner}/")[2]
                return owner, f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "backward", "autograd"  # its threads have no Python caller


@contextmanager
def one_launch(operator):
    """Counts the block as a single kernel."""
    global _events
    note("launch", operator)
    events = _events
    _events = None
    try:
        yield
    finally:
        _events = events


def summary(events):
    """The number of launches, syncs and NCCL collectives, and under "sites" each call site, the busiest first."""
    figures = {}
    for kind in ("launch", "sync", "nccl"):
        figures[kind] = sum(count for event, count in events.items() if event[0].startswith(kind))
    figures["sites"] = sorted(([count, *event] for event, count in events.items()), reverse=True)
    return figures
