"""The worker's devices, by the client's indices."""

from __future__ import annotations

import dataclasses
from typing import Any

from loomgrad import Device
from loomgrad.backend import Runtime, Target
from loomgrad.extend import OpenDevice, fingerprint_of, hardware_of, to_wire


class Devices:
    """Index 0 is the default device, and the others follow it in its backend."""

    def __init__(self) -> None:
        self._open: dict[int, OpenDevice] = {}

    def __getitem__(self, index: int) -> OpenDevice:
        return self._open[index]

    def devices(self) -> tuple[list[tuple[str, bool, int]], bytes]:
        first = Device.default
        backend, skipped, found = first.name.partition(":")[0], first.index, []
        for info in hardware_of(backend):
            if (partitions := info.partitions - max(skipped, 0)) > 0:
                found.append((f"{backend}: {info.description}", info.simulated, partitions))
            skipped -= info.partitions
        return found, b""

    def open(self, index: int) -> tuple[tuple[int, str, bool], bytes]:
        """Gives the first device that has the same target, its fingerprint, and the target.

        It also says whether `most_threads` is worth a round trip.
        """
        first = Device.default
        device = Device[f"{first.name.partition(':')[0]}:{first.index + index}"]
        self._open[index] = device
        twin = next(at for at, each in self._open.items() if each.target == device.target)
        # The fields that a subclass adds are for the backend's hooks, which run here.
        fields: dict[str, Any] = {
            each.name: getattr(device.target, each.name) for each in dataclasses.fields(Target)
        }
        limits = type(device.runtime).most_threads is not Runtime.most_threads
        return (twin, fingerprint_of(self._open[twin]), limits), to_wire(Target(**fields))
