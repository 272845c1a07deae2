"""NumPy's BLAS, for the plain products on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.rows import Array

OPERATIONS: dict[str, Callable[..., Any]] = {"matmul": np.matmul, "matvec": lambda x, w: x @ w.T}


def upload(array: Array, device: str) -> Array:
    return array


def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def wait(result: object, device: str) -> None:
    pass


def download(tensor: Array) -> Array:
    return tensor


def version() -> str:
    return np.__version__
