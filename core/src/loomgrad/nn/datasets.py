"""Small image datasets, downloaded once into the cache folder."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.errors import FileFormatError
from loomgrad.helpers import fetch
from loomgrad.nn.state import tar_extract
from loomgrad.tensor import Tensor

__all__ = ["cifar", "mnist"]

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
FASHION_MNIST_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"

_CIFAR_IMAGE = (3, 32, 32)


def _read_idx(url: str, rank: int) -> npt.NDArray[np.uint8]:
    path = fetch(url, gunzip=True)
    data, header = path.read_bytes(), struct.Struct(f">{1 + rank}I")
    mark, *shape = header.unpack_from(data.ljust(header.size, b"\0"))
    if mark != 0x800 + rank or len(data) != header.size + math.prod(shape):
        raise FileFormatError(f"{path}, from {url}, is not an IDX file of bytes with {rank} axes")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape)


def mnist(device: str | None = None, fashion: bool = False) -> tuple[Tensor, ...]:
    """(X_train, Y_train, X_test, Y_test) of MNIST or Fashion-MNIST, as uint8; images are NCHW."""
    base = FASHION_MNIST_URL if fashion else MNIST_URL
    arrays: list[npt.NDArray[Any]] = []
    for split in ("train", "t10k"):
        arrays.append(_read_idx(f"{base}{split}-images-idx3-ubyte.gz", 3)[:, None])
        arrays.append(_read_idx(f"{base}{split}-labels-idx1-ubyte.gz", 1))
        if len(arrays[-2]) != len(arrays[-1]):
            raise FileFormatError(
                f"{base} has {len(arrays[-2])} {split} images, but {len(arrays[-1])} labels"
            )
    return tuple(Tensor(array, device) for array in arrays)


def cifar(device: str | None = None) -> tuple[Tensor, ...]:
    """(X_train, Y_train, X_test, Y_test) of CIFAR-10: uint8, images (N, 3, 32, 32)."""
    path, width = fetch(CIFAR_URL, gunzip=True), 1 + math.prod(_CIFAR_IMAGE)
    files, arrays = tar_extract(path), []
    for batches in ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]):
        names = [f"cifar-10-batches-bin/{batch}.bin" for batch in batches]
        if bad := [name for name in names if name not in files or len(files[name]) % width]:
            raise FileFormatError(f"{path}, from {CIFAR_URL}, has no whole {bad[0]}")
        rows = np.concatenate([files[name].numpy() for name in names]).reshape(-1, width)
        arrays += [rows[:, 1:].reshape(-1, *_CIFAR_IMAGE), rows[:, 0]]
    return tuple(Tensor(array, device) for array in arrays)
