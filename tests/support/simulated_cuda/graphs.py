"""`torch.cuda.CUDAGraph`. native/graph.h records and replays, and tests/cuda/test_capture.py holds it to a real GPU."""

import ctypes
import itertools
from collections import defaultdict
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda import counting
from tests.support.simulated_cuda.binding import native

for _name in ("simulated_new_graph", "simulated_capturing"):
    getattr(native, _name).restype = ctypes.c_void_p
for _name in ("simulated_end_capture", "simulated_replay", "simulated_check_sync"):
    getattr(native, _name).restype = ctypes.c_char_p

_pool_numbers = itertools.count(1)
_pools = defaultdict(_pool_numbers.__next__)
_side_streams = []


def _raise_if(error):
    if error:
        raise RuntimeError(error.decode())


def wait_for_device(name):
    """Count a call that waits for the device, which is an error during a capture."""
    counting.note("sync", name)
    if is_capturing():
        _raise_if(native.simulated_check_sync(name.encode()))


def is_capturing():
    return bool(native.simulated_capturing())


def pool_handle():
    return (0, next(_pool_numbers))


@contextmanager
def on_stream(stream):
    _side_streams.append(stream)
    try:
        yield
    finally:
        _side_streams.pop()


class CUDAGraph:
    def __init__(self):
        self._graph = None
        self._is_whole = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not _side_streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._graph:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        # The allocator gives a pool's blocks only to the stream that first used them.
        number = _pools[pool or pool_handle(), _side_streams[-1].number]
        self._graph = ctypes.c_void_p(native.simulated_new_graph(number))

    def capture_end(self):
        _raise_if(native.simulated_end_capture())
        self._is_whole = True

    def replay(self):
        if not self._is_whole:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        counting.note("launch", "graph")
        _raise_if(native.simulated_replay(self._graph))

    def __del__(self, delete=native.simulated_delete_graph):
        if self._graph:
            delete(self._graph)


def install():
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph_pool_handle=pool_handle,
        stream=on_stream,
        is_current_stream_capturing=is_capturing,
        set_sync_debug_mode=lambda mode: native.simulated_forbid_syncs(mode in (2, "error")),
        get_sync_debug_mode=lambda: 2 * native.simulated_forbids_syncs(),
    )
    torch.cuda.graphs.is_current_stream_capturing = lambda: is_capturing()
