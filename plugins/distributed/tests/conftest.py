import subprocess
import sys
from pathlib import Path

import pytest

collect_ignore = ["programs"]


@pytest.fixture(scope="session")
def launch():
    """Runs Python on some ranks, as one job. A job that hangs fails by its timeout."""

    def run(ranks, *arguments, check=True):
        mpiexec = Path(sys.executable).with_name("mpiexec")
        done = subprocess.run(
            [str(each) for each in (mpiexec, "-n", ranks, sys.executable, *arguments)],
            cwd=Path(__file__).with_name("programs"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
