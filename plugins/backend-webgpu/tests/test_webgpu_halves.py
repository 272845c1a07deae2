"""float16 by the adapter's instructions, and the probe that decides whether to trust them."""

import dataclasses

import numpy as np
import pytest

from loomgrad.backend import Builder, CompileError, dtypes, lanes, scratch
from loomgrad_conformance.direct import check_function
from loomgrad_webgpu import probes
from loomgrad_webgpu.renderer import WGSLRenderer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
LARGEST = np.float32(65504)


def floats_around_ties():
    values = HALVES[np.isfinite(HALVES)].astype(np.float32)
    ties = np.r_[(values[:-1] + values[1:]) / 2, np.float32([65520, -65520, np.inf, -np.inf])]
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    floats = np.concatenate([values, ties, *beside])
    others = np.random.default_rng(0).integers(0, 1 << 32, (1 << 18) - len(floats), np.uint32)
    return np.r_[floats, others.view(np.float32)]


@pytest.mark.parametrize("in_software", [False, True])
def test_conversions_have_the_bits_of_numpys(webgpu, monkeypatch, in_software):
    if in_software:
        target = dataclasses.replace(webgpu.target, packs_halves=False)
        monkeypatch.setattr(webgpu, "renderer", WGSLRenderer(target))
    x = floats_around_ties()
    source, output = scratch(dtypes.float32, len(x)), scratch(dtypes.uint32, len(x), 1)
    b = Builder("there_and_back", len(x) // 256, 64)
    place = (b.group * 64 + b.thread) * 4 + lanes(4)
    back = b.read(source, place).cast(dtypes.float16).cast(dtypes.float32)
    b.write(output, place, back.ne(back).where(1, back.bitcast(dtypes.uint32)))
    expected = np.where(np.isnan(x), 1, x.astype(np.float16).astype(np.float32).view(np.uint32))
    check_function(b, {source: x}, output, expected)


def flushed(x):
    return np.where(np.abs(x) < 2.0**-14, x * 0, x)


def truncated(x):
    near = np.float16(x)
    return np.where(np.abs(near) > np.abs(x), np.nextafter(near, np.float16(0)), near)


def ties_away(x):
    return np.float16(np.float64(x) * (1 + 2.0**-40))


@pytest.mark.parametrize(
    ("widen", "narrow", "expected"),
    [
        (np.float32, np.float16, (True, True)),
        (lambda x: np.where(x == x, np.float32(x), np.float32("nan")), np.float16, (True, True)),
        (lambda x: flushed(np.float32(x)), np.float16, (False, True)),
        (lambda x: np.nan_to_num(np.float32(x)), np.float16, (False, True)),
        (np.float32, truncated, (True, False)),
        (np.float32, ties_away, (True, False)),
        (np.float32, lambda x: np.float16(flushed(x)), (True, False)),
        (np.float32, lambda x: np.float16(x.clip(-LARGEST, LARGEST)), (True, False)),
        (np.float32, lambda x: np.float16(np.where(x == x, x, np.inf)), (True, False)),
    ],
)
def test_the_probe_finds_what_a_mocked_driver_gets_wrong(monkeypatch, widen, narrow, expected):
    def run(context, text, words, groups):
        wide = widen(words[:, :1].astype(np.uint16).view(np.float16)).view(np.uint32)
        return np.hstack([wide, narrow(words[:, 1:].view(np.float32)).view(np.uint16)])

    monkeypatch.setattr(probes, "_run", run)
    assert probes._exact_conversions(None) == expected


def test_an_adapter_may_lack_the_instructions(monkeypatch):
    def run(*arguments):
        raise CompileError("SHADER_FLOAT16_IN_FLOAT32 is required")

    monkeypatch.setattr(probes, "_run", run)
    assert probes._exact_conversions(None) == (False, False)
