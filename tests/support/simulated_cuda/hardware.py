"""The devices that this process sees, as its environment describes them."""

import os
import uuid
from dataclasses import dataclass

from tests.support.simulated_cuda.binding import native


@dataclass(frozen=True)
class Properties:
    """What `torch.cuda.get_device_properties` returns."""

    uuid: object
    total_memory: int
    name: str = "Simulated GPU"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132


devices = []


def read_environment():
    memory = int(float(os.environ.get("SIMULATED_CUDA_MEMORY", "80e9")))
    names = _listed("CUDA_VISIBLE_DEVICES", default="0,1")
    given_uuids = _listed("SIMULATED_CUDA_UUID", default="")
    devices.clear()
    for index, name in enumerate(names):
        identity = uuid.uuid5(uuid.NAMESPACE_OID, name)
        if index < len(given_uuids):
            identity = given_uuids[index]
        devices.append(Properties(identity, memory))
    native.simulated_set_hardware(len(devices), memory)


def _listed(variable, default):
    names = [name.strip() for name in os.environ.get(variable, default).split(",")]
    return [name for name in names if name not in ("", "-1")]


def used():
    touched = native.simulated_touched_devices()
    return [index for index in range(len(devices)) if touched & (1 << index)]
