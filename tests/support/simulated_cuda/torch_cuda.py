"""The functions of `torch.cuda`, which a CPU-only torch has only as stubs."""

import itertools
import time
from collections import defaultdict

import torch
import torch._dynamo  # it lists torch.cuda's functions as it is imported, and must see the real ones

from tests.support.simulated_cuda import hardware
from tests.support.simulated_cuda.binding import native
from tests.support.simulated_cuda.graphs import wait_for_device

_CUDA_DEVICE_TYPE = 1
_stream_numbers = itertools.count()

# Each device's generator keeps its seed and state, for a test to read. Draws come from the host's generator.
generators = defaultdict(torch.Generator)


def _do_nothing(*args, **kwargs):
    pass


class Event:
    def __init__(self, *args, **kwargs):
        self.recorded_at = 0.0

    def record(self, stream=None):
        self.recorded_at = time.perf_counter()

    def synchronize(self):
        wait_for_device("Event.synchronize")

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end.recorded_at - self.recorded_at)

    wait = _do_nothing


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, stream_id=0, device_index=current_device(), device_type=_CUDA_DEVICE_TYPE)

    def __init__(self, *args, **kwargs):
        self.number = next(_stream_numbers)

    def synchronize(self):
        wait_for_device("Stream.synchronize")

    def query(self):
        return True

    def record_event(self, event=None):
        return event or Event()

    wait_stream = _do_nothing
    wait_event = _do_nothing


def lazy_init():
    if native.simulated_is_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not hardware.devices:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True


def current_device():
    return native.simulated_current_device()


def _index_of(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    if device is None:
        return current_device()
    if device >= len(hardware.devices):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def set_device(device):
    lazy_init()
    exchange_device(_index_of(device))


def exchange_device(index):
    if index < 0:  # torch's way to say "stay"
        return -1
    previous = current_device()
    native.simulated_set_device(index)
    return previous


def get_device_properties(device=None):
    return hardware.devices[_index_of(device)]


def manual_seed_all(seed):
    for index in range(len(hardware.devices)):
        generators[index].manual_seed(int(seed))


def mem_get_info(device=None):
    total = native.simulated_total_bytes()
    return total - native.simulated_used_bytes(), total


def _clone_storage(storage):
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
    return copy.untyped_storage().copy_(storage)


# torch._dynamo refuses one function under two names, hence a lambda for each.
_REPLACEMENTS = {
    "is_available": lambda: bool(hardware.devices),
    "device_count": lambda: len(hardware.devices),
    "current_device": current_device,
    "set_device": set_device,
    "get_device_properties": get_device_properties,
    "is_bf16_supported": lambda including_emulation=True: True,
    "_exchange_device": exchange_device,
    "_maybe_exchange_device": lambda index: exchange_device(index),
    "_lazy_init": lazy_init,
    "_lazy_call": lambda *args, **kwargs: None,
    "_is_in_bad_fork": lambda: bool(native.simulated_is_bad_fork()),
    # Streams
    "Stream": Stream,
    "Event": Event,
    "current_stream": lambda device=None: Stream(),
    "default_stream": lambda device=None: Stream(),
    "synchronize": lambda device=None: wait_for_device("cuda.synchronize"),
    # Random numbers
    "manual_seed": lambda seed: generators[current_device()].manual_seed(int(seed)),
    "manual_seed_all": manual_seed_all,
    "initial_seed": lambda: generators[current_device()].initial_seed(),
    "get_rng_state": lambda device=None: generators[_index_of(device)].get_state(),
    "set_rng_state": lambda state, device=None: generators[_index_of(device)].set_state(state),
    # Memory. Nothing is cached, so what is reserved is what is in use.
    "memory_allocated": lambda device=None: native.simulated_used_bytes(),
    "memory_reserved": lambda device=None: native.simulated_used_bytes(),
    "max_memory_allocated": lambda device=None: native.simulated_peak_bytes(),
    "max_memory_reserved": lambda device=None: native.simulated_peak_bytes(),
    "reset_peak_memory_stats": lambda device=None: native.simulated_reset_peak(),
    "mem_get_info": mem_get_info,
    "memory_stats": lambda device=None: {},
    "empty_cache": lambda: None,
}


def install():
    vars(torch.cuda).update(_REPLACEMENTS)
    torch.cuda.nvtx.range_push = lambda message: None
    torch.cuda.nvtx.range_pop = lambda: None
    torch.cuda.nccl.version = lambda: (2, 27, 5)
    torch.UntypedStorage.clone = _clone_storage  # a CPU-only torch cannot make a device's storage directly
