"""Nested tuples, lists and dicts of tensors, as the transforms take and give them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any


def mapped(tree: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    """`tree` with `change(path, leaf)` for each leaf. A path reads as Python: `xs[0]['mask']`."""
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, value in tree.items():
            twin[key] = mapped(value, f"{path}[{key!r}]", change)
        return twin
    if isinstance(tree, tuple | list):
        items = [mapped(each, f"{path}[{at}]", change) for at, each in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return None if tree is None else change(path, tree)


def leaves_of(tree: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(tree, name, found.__setitem__)
    return found


def filled(tree: Any, name: str, leaves: Mapping[str, Any]) -> Any:
    """`tree` with those of its leaves replaced that `leaves` has."""
    return mapped(tree, name, lambda path, leaf: leaves.get(path, leaf))


def spread(prefix: Any, tree: Any, name: str) -> dict[str, Any]:
    """For each leaf of `tree`, the entry of `prefix` that stands for it or for a part around it."""
    if not isinstance(prefix, dict | tuple | list):
        return dict.fromkeys(leaves_of(tree, name), prefix)
    keys: Any = prefix.keys() if isinstance(prefix, dict) else range(len(prefix))
    own = (
        tree.keys()
        if isinstance(tree, dict)
        else isinstance(tree, tuple | list) and range(len(tree))
    )
    if keys != own:
        raise ValueError(f"the axes {prefix} do not have the structure of {name}")
    parts = (spread(prefix[key], tree[key], f"{name}[{key!r}]") for key in keys)
    return {path: entry for part in parts for path, entry in part.items()}
