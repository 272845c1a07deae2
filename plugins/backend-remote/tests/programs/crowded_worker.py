"""A worker whose device is the interpreter, where only maps have registers for over 48 threads."""

import os

from loomgrad import Device
from loomgrad.backend import DeviceError
from loomgrad_remote.worker import main

os.environ["LOOM_DEVICE"] = "PYTHON"
interpreter = Device["PYTHON"]


class Crowded(type(interpreter.runtime)):
    def most_threads(self, function):
        return None if function[0].name.startswith("map") else 48

    def launch(self, function, buffers, scalars):
        if function[0].threads > (self.most_threads(function) or 256):
            raise DeviceError("too many registers")
        super().launch(function, buffers, scalars)


interpreter.runtime.__class__ = Crowded
main()
