import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_fresh():
    """Runs code in a new interpreter that has only the settings it is given."""

    def run(body, check=True, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LOOM_")}
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(body)],
            env=inherited | {"LOOM_DEVICE": "CPU"} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    return run
