"""The exceptions that loomgrad raises, beside Python's own."""


def install_hint(folder: str) -> str:
    """How to get the package in a folder of the repository. None of them is on PyPI."""
    return f"in a clone of loomgrad, run `pip install ./{folder}`"


class LoomError(Exception):
    """A failure whose message is meant for the user, so that commands print it as one line."""


class SettingError(LoomError, ValueError):
    """A setting has a value that it cannot take."""


class DeviceError(LoomError, RuntimeError):
    """A device is missing, has failed, or cannot do what was asked."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation cannot be met."""


class CompileError(DeviceError):
    """A backend's compiler refused a kernel."""


class PluginError(DeviceError):
    """A plugin does not keep the contract."""


class FileFormatError(LoomError, ValueError):
    """A file is damaged, or is not what it was taken for."""


class DownloadError(LoomError, OSError):
    """A URL cannot be fetched."""


class JitError(LoomError, RuntimeError):
    """A function did something that cannot be recorded."""


class JitWarning(UserWarning):
    """A TinyJit runs its function at each call, since a replay would not do the same."""


class MismatchError(LoomError, AssertionError):
    """Operands do not fit each other or the operation. tinygrad asserts in these cases."""


class SpecError(LoomError, RuntimeError):
    """A graph breaks the rules of its stage, which is a bug in the pass that made it."""

    def __init__(self, message: str, node: object = None) -> None:
        super().__init__(message)
        self.node = node


class RewriteCycleError(LoomError, RuntimeError):
    """Rewrite rules undo each other."""
