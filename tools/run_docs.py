"""Runs the Python blocks of each page as one program. Some download models.

Blocks with prompts are doctests, which `make test` runs. A block that quotes the source is checked
by being found there.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def squeezed(text: str) -> str:
    return "".join(text.split())


def main() -> None:
    packages = [ROOT / "core", ROOT / "conformance", *(ROOT / "plugins").glob("*/")]
    files = [file for package in packages for file in package.glob("src/**/*.py")]
    files += (ROOT / "examples").glob("*.py")
    source = squeezed("".join(file.read_text("utf-8") for file in files))
    pages = [*(ROOT / "docs").glob("*.md"), *(package / "README.md" for package in packages)]
    for page in sorted(pages):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        program = [each for each in blocks if ">>>" not in each and squeezed(each) not in source]
        if program:
            print(f"running {page.relative_to(ROOT)}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "page.py").write_text("\n".join(program), "utf-8")
                env = os.environ | {"LOOM_DEVICE": "CPU"}
                subprocess.run([sys.executable, "page.py"], cwd=folder, env=env, check=True)


if __name__ == "__main__":
    main()
