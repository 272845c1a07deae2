"""Checks that every rank makes, on any device and any number of ranks. Rank 0 lists those passed.

On a machine with GPUs: mpiexec -n 2 python checks.py FOLDER
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import loomgrad_distributed as distributed
from loomgrad import Context, Tensor, TinyJit, dtypes, nn
from loomgrad.extend import FileFormatError, Launched, collect_events
from loomgrad_distributed import DistributedError, all_gather, all_reduce, broadcast, reduce_scatter

RANK, SIZE, _, _ = distributed.init(timeout=200)
FOLDER = Path(sys.argv[1])
ALL = np.random.default_rng(0).integers(-9, 9, (SIZE, 2 * SIZE, 3 * SIZE)).astype(np.float32)
LAST = SIZE - 1


@contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind}")


def same(tensor, expected):
    assert tensor.shape == np.shape(expected), (tensor.shape, np.shape(expected))
    assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-6)


def values():
    x = Tensor(ALL[RANK])
    for op in ("sum", "mean", "max", "min"):
        same(all_reduce(x, op), getattr(ALL, op)(0))
    same(all_reduce(x.T[1:]), ALL.sum(0).T[1:])
    same(broadcast(x, LAST), ALL[LAST])
    for axis in (0, -1):
        same(all_gather(x, axis), np.concatenate(ALL, axis))
        same(reduce_scatter(x, "mean", axis), np.split(ALL.mean(0), SIZE, axis)[RANK])
    same(all_gather(Tensor(RANK)), np.arange(SIZE))
    same(all_gather(x[:0], 1), np.zeros((0, 3 * SIZE * SIZE)))
    assert np.isnan(all_reduce(Tensor([np.nan if RANK == LAST else 1.0]), "max").item())
    same(x, ALL[RANK])


def other_dtypes():
    for dtype in (dtypes.bool, dtypes.int16, dtypes.uint64, dtypes.bfloat16, dtypes.float64):
        stack = Tensor(np.abs(ALL[:, 0]) * 1000).cast(dtype).realize()
        total, expected = all_reduce(stack[RANK]), stack.sum(0)
        assert (total.dtype, total.tolist()) == (expected.dtype, expected.tolist())
        assert all_gather(stack[RANK : RANK + 1]).tolist() == stack.tolist()


def gradients():
    """Against one process that holds every rank's tensor, and adds up their losses."""
    weights = Tensor(ALL[::-1].copy())
    for collective, reference in [
        (lambda x: all_reduce(x, "mean"), lambda xs, _: xs.mean(0)),
        (lambda x: broadcast(x, LAST), lambda xs, _: xs[LAST]),
        (lambda x: all_gather(x[:2]), lambda xs, _: xs[:, :2].flatten(0, 1)),
        (lambda x: reduce_scatter(x)[:1], lambda xs, rank: xs.sum(0)[2 * rank]),
    ]:
        x, xs = Tensor(ALL[RANK], requires_grad=True), Tensor(ALL)
        (collective(x * 2).square() * weights[RANK]).sum().backward()
        losses = [(reference(xs * 2, at).square() * weights[at]).sum() for at in range(SIZE)]
        assert_allclose(x.grad.numpy(), sum(losses).gradient(xs)[0].numpy()[RANK], atol=1e-2)
    x = Tensor([RANK + 1.0], requires_grad=True)
    (slope,) = all_reduce(x).square().sum().gradient(x)
    same(slope.sum().gradient(x)[0], [2 * SIZE**2])


def laziness():
    """Results that are unused, read by one rank, read twice, or read in another order."""
    x = Tensor([RANK + 1.0])
    all_reduce(x * 100)
    first, second = all_reduce(x), all_reduce(x * 10)
    total = SIZE * (SIZE + 1) / 2
    if RANK == 0:
        assert [(first + n).item() for n in range(3)] == [total, total + 1, total + 2]
    if RANK == LAST:
        assert (second.item(), first.item()) == (10 * total, total)
    distributed.barrier()


def replays():
    """Rank 0 records a step late, so that replays meet plain calls and recordings."""
    weight = Tensor([2.0], requires_grad=True)

    @TinyJit
    def step(x):
        all_gather(x)
        distributed.barrier()
        total = all_reduce(all_reduce(x * weight) * x)
        return total, total.sum().gradient(weight)[0]

    for count in range(5):
        total, gradient = (step.fxn if RANK == count == 0 else step)(Tensor([1.0 * count + RANK]))
        sum_of_all = SIZE * count + SIZE * LAST / 2
        same(total, [2 * sum_of_all**2])
        same(gradient, [SIZE * sum_of_all * (count + RANK)])
    recorded = step._latest
    step(Tensor([0.0]))
    assert step._latest is recorded is not None


def disagreements():
    if SIZE == 1:
        return
    odd, x = RANK == LAST, Tensor.ones(2 * SIZE)
    for call, words in [
        (lambda: all_reduce(x.reshape(2, -1) if odd else x), f"float32[2, {SIZE}]"),
        (lambda: all_reduce(x[:0] if odd else x), "float32[0]"),
        (lambda: all_reduce(x.half() if odd else x), "float16"),
        (lambda: all_reduce(x, "mean" if odd else "sum"), "op=mean"),
        (lambda: (reduce_scatter if odd else all_reduce)(x), "reduce_scatter"),
        (lambda: broadcast(x, int(odd)), "root=1"),
        (lambda: distributed.save_checkpoint("", {}) if odd else all_reduce(x), "checkpoint"),
    ]:
        with raises(DistributedError, "disagree", "rank 0 ", f"rank {LAST} ", words):
            call()
    a, b = Tensor([1.0], requires_grad=True), Tensor([2.0], requires_grad=True)
    first, second = all_reduce(a), all_reduce(b)
    with raises(DistributedError, "differentiates"):  # the gradients would change places
        (first + second * 2 if odd else second * 2 + first).sum().backward()
    a.grad, b.grad = (None, Tensor([1.0])) if odd else (Tensor([1.0]), None)
    with raises(DistributedError, "none for those at [0]"):
        distributed.average_gradients([a, b])
    with raises(ValueError, f"among {SIZE} ranks"):
        reduce_scatter(Tensor.ones(SIZE + 1))
    same(all_reduce(x), np.full(2 * SIZE, SIZE))


def buckets():
    shapes = [(3,), (8, 8), (), (0,), (40,), (5,), (2,)]
    params = [Tensor.zeros(shape, requires_grad=True) for shape in shapes]
    params.append(Tensor.zeros(4, dtype=dtypes.bfloat16, requires_grad=True))
    ramps = [np.arange(each.numel()).reshape(each.shape) + at for at, each in enumerate(params)]
    for each, ramp in zip(params[1:], ramps[1:], strict=True):
        each.grad = Tensor(np.array(ramp + 2 * RANK), dtype=each.dtype)
    with collect_events() as events, Context(DEBUG=2):
        distributed.average_gradients(params, bucket_bytes=4 * 70)
    assert sum(isinstance(each, Launched) and each.name == "all_reduce" for each in events) == 2
    assert (params[0].grad, params[-1].grad.dtype) == (None, dtypes.bfloat16)
    for each, ramp in zip(params[1:], ramps[1:], strict=True):
        same(each.grad, ramp + LAST)


def checkpoints():
    """A resumed job goes on bit for bit, with Adam's state, its rate and each rank's dropout."""

    def start(seed):
        Tensor.manual_seed(seed + RANK)
        layer = nn.Linear(3 * SIZE, 2)
        optimizer = distributed.DataParallel(nn.optim.Adam(nn.state.get_parameters(layer), 0.1))
        schedule = nn.optim.lr_scheduler.LinearLR(optimizer)

        @TinyJit
        @Tensor.train()
        def step():
            optimizer.zero_grad()
            layer(Tensor(ALL[RANK]).dropout(0.5)).square().mean().backward()
            optimizer.step()
            schedule.step()
            return layer.weight.detach().clone()

        return {"layer": layer, "optimizer": optimizer, "schedule": schedule}, step

    path = FOLDER / ("run" if RANK == 0 else "only rank 0 needs the file")
    state, step = start(0)
    assert distributed.load_checkpoint(path, state, missing_ok=True) == {}
    for _ in range(3):
        step()
    distributed.save_checkpoint(path, state, steps=3)
    expected = [step().numpy() for _ in range(3)]
    assert_array_equal(all_gather(Tensor(expected[-1])[None]).numpy(), [expected[-1]] * SIZE)
    for resumed, resumed_step in [(state, step), start(50)]:
        assert distributed.load_checkpoint(path, resumed) == {"steps": 3}
        assert_array_equal([resumed_step().numpy() for _ in range(3)], expected)

    failure = FileFormatError if RANK == 0 else DistributedError
    with raises(failure, f"layer.weight is float32[2, {3 * SIZE}]", "float32[2, 1] in this"):
        distributed.load_checkpoint(path, state | {"layer": nn.Linear(1, 2)})
    with raises(OSError if RANK == 0 else DistributedError, "no folder"):
        distributed.save_checkpoint(FOLDER / "absent" / "run", state)
    for notes, words in [({}, "not written by"), ({"loomgrad.checkpoint": {"version": 9}}, "9")]:
        nn.state.safe_save({}, path, notes)
        with raises(failure, words):
            distributed.load_checkpoint(path, {})


CHECKS = values, other_dtypes, gradients, laziness, replays, disagreements, buckets, checkpoints
for check in CHECKS:
    if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
        check()
        if RANK == 0:
            print(check.__name__, flush=True)
