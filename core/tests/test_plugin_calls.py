from dataclasses import dataclass, field

import numpy as np
import pytest

from loomgrad import Tensor, TinyJit, dtypes
from loomgrad.extend import call_plugin


@dataclass(frozen=True)
class Reverse:
    label: str
    log: list = field(compare=False)

    def __call__(self, result, source):
        data = np.empty(source.nbytes // 4, np.float32)
        source.device.allocator.copy_out(data.view(np.uint8).data, source.handle)
        result.device.allocator.copy_in(result.handle, data[::-1].copy().view(np.uint8).data)
        self.log.append(self.label)


def reverse(x, label, log, **more):
    return call_plugin("reverse", Reverse(label, log), [x], x.shape, dtypes.float32, **more)


def test_a_call_is_a_step_between_kernels():
    assert (reverse(Tensor([1.0, 2.0, 3.0]) * 2, "step", []) + 1).tolist() == [7.0, 5.0, 3.0]


def test_each_call_runs_once_however_its_result_is_used():
    log, x = [], Tensor([1.0, 2.0], requires_grad=True)
    reverse(x * 3, "unused", log)
    y = reverse(x, "used", log, gradient=lambda g, _: [g.flip(0)])
    assert [(y + n).tolist() for n in range(3)] == [[2 + n, 1 + n] for n in range(3)]
    assert y.square().sum().gradient(x)[0].tolist() == [2, 4]
    assert log == ["unused", "used"]


def test_a_replay_repeats_every_call_in_order():
    log = []

    @TinyJit
    def step(x):
        reverse(x * 2, "unused", log)
        kept = reverse(x, "kept", log)
        reverse(x + 1, "last", log)
        return kept + 1

    assert [step(Tensor([float(n), 9.0])).tolist() for n in range(4)] == [
        [10.0, n + 1.0] for n in range(4)
    ]
    assert log == ["unused", "kept", "last"] * 4


def test_a_call_has_the_gradient_that_it_is_given():
    x = Tensor([1.0, 2.0], requires_grad=True)
    y = reverse(x, "forward", [], gradient=lambda g, *_: [g.flip(0)])
    assert (y * Tensor([3.0, 5.0])).sum().gradient(x)[0].tolist() == [5.0, 3.0]
    with pytest.raises(RuntimeError, match="no gradient"):
        reverse(x, "forward", []).sum().gradient(x)


def test_a_sharded_operand_is_refused():
    with pytest.raises(ValueError, match="reverse takes tensors on one device"):
        reverse(Tensor([1.0, 2.0]).shard(["CPU:0", "CPU:1"], 0), "sharded", [])
