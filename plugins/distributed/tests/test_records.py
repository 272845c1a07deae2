"""A checkpoint whose metadata is damaged."""

import json

import pytest

import loomgrad_distributed as distributed
from loomgrad import Device, Tensor, nn
from loomgrad.extend import FileFormatError

RANDOM = {"seed": 1, "devices": {"": [2, 3]}}
RECORD = {"version": 2, "random": [RANDOM], "notes": {}, "save": "0" * 32, "ranks": 1, "shapes": {}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("notes", None),
        ("random", {}),
        ("random", [{"seed": 1}]),
        ("random", [RANDOM | {"devices": {"": [-1, 0]}}]),
        ("random", [RANDOM | {"children": "1"}]),
        ("save", ".."),
        ("ranks", 2**40),
        ("ranks", 1.0),
        ("shapes", {"0": 3}),
    ],
)
def test_the_entry_at_fault_is_named(tmp_path, monkeypatch, name, value):
    nn.state.safe_save(
        {}, tmp_path / "a", {"loomgrad.checkpoint": json.dumps(RECORD | {name: value})}
    )
    monkeypatch.setattr(distributed.world, "_job", None)
    monkeypatch.setattr(Device, "DEFAULT", Device.DEFAULT)
    distributed.rehearse(1)
    with pytest.raises(FileFormatError, match=f"no valid '{name}'"):
        distributed.load_checkpoint(tmp_path / "a", [Tensor.zeros(3)])
