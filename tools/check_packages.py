"""Builds every package into dist/, and installs the core and a backend as users would.

With --all, it installs every package so, and has each do its main job. That takes minutes, and
needs what `.ci/run` installs.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
PACKAGES = [ROOT / "core", ROOT / "conformance", *sorted((ROOT / "plugins").glob("*/"))]
SMALLEST = "core", "plugins/backend-cpu"  # the fewest packages that can compute
_FOR_THE_JOBS = "mpich", "ziglang>=0.17,<0.18"


def run(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build(package: Path) -> Path:
    """The wheel is built from the sdist, so what it has, both have."""
    before = set(DIST.glob("*.whl"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", DIST, package)
    (wheel,) = set(DIST.glob("*.whl")) - before
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        licences = [archive.read(name) for name in names if name.endswith("/licenses/LICENSE")]
    sources = run("git", "ls-files", cwd=package / "src").splitlines()
    if missing := sorted(set(sources) - set(names)):
        sys.exit(f"{wheel.name} lacks {', '.join(missing)}")
    if not any(name.endswith("/py.typed") for name in names):
        sys.exit(f"{wheel.name} lacks py.typed")
    if licences != [(ROOT / "LICENSE").read_bytes()]:
        sys.exit(f"{package} needs a copy of the repository's LICENSE")
    print(f"built {wheel.name}")
    return wheel


def lowest_versions(folder: str) -> list[str]:
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text("utf-8"))["project"]
    needs = project["dependencies"]
    return [need.replace(">=", "==") for need in needs if not need.startswith("loomgrad")]


@contextmanager
def installed(*requirements: str | Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """A new environment outside the checkout: its folder of scripts, and variables to run them."""
    with tempfile.TemporaryDirectory(prefix="loomgrad é ") as name:
        folder = Path(name)
        venv.create(folder, symlinks=os.name != "nt")
        scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        python = scripts / Path(sys.executable).name
        run(sys.executable, "-m", "pip", "--python", python, "install", *requirements, cwd=folder)
        env = {k: v for k, v in os.environ.items() if not k.startswith(("LOOM_", "PYTHON"))}
        yield scripts, env | {"LOOM_CACHE_DIR": str(folder / "cache")}


def try_install(how: str, *requirements: str | Path) -> None:
    """Runs the README's example where no compiler can be found."""
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    with installed(*requirements) as (scripts, env):
        python, env["PATH"] = scripts / Path(sys.executable).name, ""
        devices = run(scripts / "loomgrad", "devices", cwd=scripts.parent, env=env)
        printed = run(python, "-W", "error", "-c", example, cwd=scripts.parent, env=env)
    if printed.strip() != example.rpartition("# ")[2].strip():
        sys.exit(f"{how}, the README's example printed {printed!r}")
    print(f"ran {how}: {' '.join(devices.split())}")


def try_all(how: str, *requirements: str | Path) -> None:
    torch = f"torch=={version('torch').partition('+')[0]}"  # the one that the Makefile installed
    with installed(*requirements, torch, *_FOR_THE_JOBS) as (scripts, env):
        env["PATH"] = os.pathsep.join([str(scripts), env["PATH"]])
        jobs = Path(__file__).with_name("main_jobs.py")
        print(f"{how}:\n{run(scripts / 'python', jobs, cwd=scripts.parent, env=env)}")


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    wheels = {package: build(package) for package in PACKAGES}
    smallest = [wheels[ROOT / folder] for folder in SMALLEST]
    try_install("from the wheels", *smallest)
    urls = {x: f"git+{ROOT.as_uri()}#subdirectory={x.relative_to(ROOT).as_posix()}" for x in wheels}
    try_install("from git", *[urls[ROOT / folder] for folder in SMALLEST])
    if "--all" in sys.argv:
        try_all("every package, from its wheel", *wheels.values())
        try_all("every package, from git", *urls.values())
    if sys.version_info[:2] == (3, 11):  # old releases have no wheels for newer Pythons
        lowest = [need for folder in SMALLEST for need in lowest_versions(folder)]
        try_install(f"with {', '.join(lowest)}", *smallest, *lowest)


if __name__ == "__main__":
    main()
