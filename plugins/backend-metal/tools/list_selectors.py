"""Writes the simulator's selectors.json from the metadata in PyObjC's wheel, on any system.

pip download --no-deps --only-binary :all: --platform macosx_11_0_universal2 pyobjc-framework-Metal
python plugins/backend-metal/tools/list_selectors.py pyobjc_framework_metal-*.whl
"""

import argparse
import ast
import json
import os
import sys
import zipfile
from pathlib import Path
from unittest import mock

SIMULATOR = Path(__file__).parents[1] / "src" / "loomgrad_metal" / "simulator"
_UNLISTED = {"setLanguageVersion:": ["Q"]}  # PyObjC reads plain types from the class itself


def listed_in(wheel: Path) -> dict[str, list[str]]:
    objc = mock.MagicMock(arch="arm64")
    with zipfile.ZipFile(wheel) as archive, mock.patch.dict(sys.modules, objc=objc):
        exec(archive.read("Metal/_metadata.py"), {})
    listed = {
        selector.decode(): info
        for (_, selector, info), _ in objc.registerMetaDataForSelector.call_args_list
    }
    # Without this mark, PyObjC retains a new buffer once too often, and it is never freed.
    if not listed["newBufferWithLength:options:"]["retval"].get("already_retained"):
        sys.exit(f"{wheel.name} leaks every object that Metal makes")
    return _UNLISTED | {
        selector: [
            os.fsdecode(each.get("type", "?"))
            for _, each in sorted(info.get("arguments", {}).items())
        ]
        for selector, info in listed.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Lists the selectors that the stand-in has.")
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    tree = ast.parse((SIMULATOR / "stand_in.py").read_text())
    names = {each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    used = {s: types for s, types in listed_in(wheel).items() if s.replace(":", "_") in names}
    table = {"version": 1, "source": wheel.name, "selectors": dict(sorted(used.items()))}
    (SIMULATOR / "selectors.json").write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
