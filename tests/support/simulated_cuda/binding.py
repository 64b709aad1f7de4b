"""The compiled library. Importing this module loads it, which has to happen before torch is imported."""

import ctypes
import sys

from tests.support.simulated_cuda import build

if "torch" in sys.modules:
    raise RuntimeError('the simulated device must be installed before torch is imported: pass device="simulated"')

native = ctypes.CDLL(str(build.library()))
native.simulated_set_hardware.argtypes = [ctypes.c_int, ctypes.c_int64]
native.simulated_touched_devices.restype = ctypes.c_int64
native.simulated_total_bytes.restype = ctypes.c_int64
native.simulated_used_bytes.restype = ctypes.c_int64
native.simulated_peak_bytes.restype = ctypes.c_int64
