"""Compares what the manual shows of the exported names, hooks, settings and commands with
`public-surface.txt`."""

from __future__ import annotations

import argparse
import enum
import functools
import importlib
import inspect
import operator
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from loomgrad import settings
from loomgrad.plugin import hooks, host

ROOT = Path(__file__).resolve().parents[1]
PINNED = ROOT / "public-surface.txt"
HEADER = "# What loomgrad promises to keep. `make pin` writes this file: see CONTRIBUTING.md."

# Where the manual's names are looked for.
MODULES = """
    loomgrad loomgrad.fft
    loomgrad.nn loomgrad.nn.optim loomgrad.nn.state loomgrad.nn.datasets loomgrad.nn.gguf
    loomgrad.nn.onnx loomgrad.helpers loomgrad.tensor loomgrad.engine.jit loomgrad.uop.ops
    loomgrad.llm.gguf loomgrad.backend loomgrad.extend loomgrad_onnx loomgrad_distributed
    loomgrad_models.language loomgrad_models.vision loomgrad_models.speech loomgrad_models.diffusion
    loomgrad_conformance.simulator loomgrad.device loomgrad.dtype loomgrad.errors
    loomgrad_conformance.runner loomgrad_models.bert loomgrad_models.clip loomgrad_onnx.backend
    loomgrad_models.lora loomgrad_models.embeddings loomgrad.linalg
""".split()
# Modules, and names elsewhere, that are not pinned although the manual shows them.
EXPERIMENTAL_MODULES = [
    "loomgrad.ops",
    "loomgrad.runtime",
    "loomgrad.tile",
    "loomgrad.kernels.simd",
]
EXPERIMENTAL_NAMES = {"loomgrad_claim", "NamedKernel", "call_operation", "on_stream", "borrow"}
EXPERIMENTAL_NAMES |= {"loomgrad_supports", "loomgrad_compile", "loomgrad_fallback", "Delegated"}
EXPERIMENTAL_NAMES |= {"Node", "Subgraph", "Value", "Run", "Step"}
EXPERIMENTAL_NAMES |= {"Exporter", "Exported", "BERNOULLI", "fitted", "polynomial"}
_PROTOCOLS = "__array__", "__dlpack__", "__dlpack_device__", "__enter__", "__iter__", "__len__"


@functools.cache
def shown() -> set[str]:
    """The names and options in the manual's code, and the dtypes in its prose."""
    pages = [page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    code = " ".join(text for page in pages for _, text in re.findall(r"(?s)(`+)(.+?)\1", page))
    words = {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}
    words.update(map(str.capitalize, re.findall(r"(\w+)\.\w", code)))  # as in `vocabulary.encode`
    words.update(re.findall(r"\b[a-z]+\d\w*", " ".join(pages)))
    return words - EXPERIMENTAL_NAMES


def exported(path: str) -> dict[str, Any]:
    """A module's `__all__`, or else what it defines, by full path."""
    module = importlib.import_module(path)
    names = getattr(module, "__all__", None) or vars(module).keys() & re.findall(
        r"(?m)^(?:def |class )?([A-Za-z]\w*)(?:[(:]| =)", inspect.getsource(module)
    )
    return {f"{path}.{name}": getattr(module, name) for name in names}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("loomgrad")


def parameters_of(function: Any) -> str:
    """Without annotations, and with only those defaults that read the same everywhere."""
    bare = []
    for each in inspect.signature(function).parameters.values():
        default = each.default
        if default is not each.empty and not isinstance(default, int | float | str | tuple | None):
            default = ...
        bare.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def is_public(name: str, member: Any) -> bool:
    """The manual shows special methods such as `__add__`, `__radd__` and `__len__` by their use."""
    if not name.startswith("_"):
        return name in shown()
    spellings = name, name.replace("__r", "__", 1)
    is_operator = any(inspect.isbuiltin(vars(operator).get(each)) for each in spellings)
    return callable(member) and name != "__eq__" and (is_operator or name in _PROTOCOLS)


def members_of(kind: type, listed: Collection[type] = ()) -> dict[str, Any]:
    """Leaves out what it inherits from the `listed` classes."""
    above = {each for base in kind.__mro__[1:] if base in listed for each in base.__mro__}
    members: dict[str, Any] = {}
    for base in (type(kind), *reversed(kind.__mro__)):
        if is_ours(base) and base not in above:
            members |= {name: each for name, each in vars(base).items() if is_public(name, each)}
    return dict(sorted(members.items()))


def describe_value(path: str, value: Any) -> str:
    prefix = "abstract " * (getattr(value, "__isabstractmethod__", False) is True)
    value = inspect.unwrap(value)
    return prefix + path + (parameters_of(value) if inspect.isfunction(value) else "")


def describe_class(path: str, kind: type, listed: Collection[type]) -> Iterator[str]:
    is_made = not issubclass(kind, enum.Enum | BaseException)
    yield path + (parameters_of(kind) if is_made else "")
    for base in kind.__mro__[1:]:
        if base in listed or (issubclass(base, Exception) and base is not Exception):
            yield f"{path} is a {base.__name__}"
    fields = inspect.signature(kind).parameters if is_made else {}
    for name, member in members_of(kind, listed).items():
        if name not in fields:
            yield describe_value(f"{path}.{name}", member)


def names() -> Iterator[str]:
    """A class's members are listed where it, or one of its objects, is first met."""
    values = {
        path: value
        for module in MODULES
        for path, value in sorted(exported(module).items())
        if path.rpartition(".")[2] in shown()
    }
    kinds = {path: x if inspect.isclass(x) else type(x) for path, x in values.items()}
    homes = {kind: path for path, kind in reversed(kinds.items()) if is_ours(kind)}
    for path, kind in kinds.items():
        if homes.get(kind) != path:
            yield describe_value(path, values[path])
        elif kind is values[path]:
            yield from describe_class(path, kind, homes)
        else:
            yield path
            yield from (describe_value(f"{path}.{k}", v) for k, v in members_of(kind).items())


def surface() -> Iterator[str]:
    yield from names()
    yield f"OLDEST_API_VERSION {hooks.OLDEST_API_VERSION}"
    for name, hook in (members_of(hooks.BackendHooks) | members_of(hooks.ToolHooks)).items():
        yield f"hook {name}{parameters_of(hook)}"
    for setting in settings.ALL.values():
        spellings = f"LOOM_{setting.name}", setting.bare
        if shown().intersection((setting.name, *spellings)):
            yield from (f"setting {name}" for name in spellings if name)
    yield "command devices"
    commands = [each for found in host.tools().hook.loomgrad_commands() for each in found]
    for command in sorted(commands, key=lambda command: command.name):
        if command.name not in shown():
            continue
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"command {command.name}"
        for action in parser._actions:
            for option in action.option_strings or [action.dest]:
                if option in shown() or not action.option_strings:
                    yield f"command {command.name} {option}"


def keeps(new: str, old: str) -> bool:
    """Whether `new` is `old` with more optional parameters at its end, or a hook with more."""
    start = old.removesuffix(")")
    if start == old or not new.startswith(start + ", " * (not start.endswith("("))):
        return False
    added = re.sub(r"\(.*?\)|'.*?'", "", new.removeprefix(start)).removeprefix(", ").split(", ")
    return old.startswith("hook ") or all("=" in each or "*" in each for each in added)


def breaks(pinned: list[str], found: list[str]) -> list[str]:
    """What has gone or changed, and methods that existing subclasses would now have to define."""
    gone, added = set(pinned) - set(found), set(found) - set(pinned)
    classes = {line.partition("(")[0] for line in pinned}
    return [
        *(f"- {old}" for old in pinned if old in gone and not any(keeps(x, old) for x in added)),
        *(
            f"+ {new}"
            for new in sorted(added)
            if new.startswith("abstract ")
            and new.split()[1].partition("(")[0].rpartition(".")[0] in classes
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="pin what has been added")
    parser.add_argument("--force", action="store_true", help="also pin what breaks the promise")
    options = parser.parse_args()
    pinned, found = PINNED.read_text("utf-8").splitlines()[1:], list(surface())
    if (broken := breaks(pinned, found)) and not options.force:
        sys.exit("\n".join(["This would break programs or plugins:", *broken]))
    if options.write:
        PINNED.write_text("\n".join([HEADER, *found, ""]), "utf-8")
    elif added := sorted(set(found) - set(pinned)):
        sys.exit("\n".join(["The manual shows these. To promise them, run `make pin`:", *added]))


if __name__ == "__main__":
    main()
