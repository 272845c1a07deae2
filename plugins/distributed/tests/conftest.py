import subprocess
import sys
from pathlib import Path

import pytest

NAMESPACES = (
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--kill-child",
    "--mount-proc",
)


@pytest.fixture(scope="session")
def launch():
    """Runs Python on some ranks, as one job. A job that hangs fails by its timeout.

    If `apart`, each rank is in a network namespace of its own, on a bridge that leads nowhere else.
    """

    def run(ranks, *arguments, check=True, apart=False):
        mpiexec = Path(sys.executable).with_name("mpiexec")
        command = mpiexec, "-n", ranks, sys.executable, *arguments
        if apart:
            command = *NAMESPACES, "bash", "machines.sh", ranks, *command
        done = subprocess.run(
            [str(each) for each in command],
            cwd=Path(__file__).with_name("programs"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
