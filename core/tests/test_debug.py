"""What `DEBUG` prints, and what tools are told."""

import re

import numpy as np
import pytest
from loomgrad.uop.ops import PatternMatcher, UPat, graph_rewrite

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, UOp, Variable
from loomgrad.extend import (
    Launched,
    Recorded,
    Rewritten,
    clear_caches,
    collect_events,
    line_of,
    rule_counts,
)

FIRST_SHOWN_AT = {
    1: r"^opened CPU",
    2: r"^CPU +[\d.]+ us +[\d.]+ GFLOP/s +[\d.]+ GB/s  map_3$",
    3: r"^Map built by .*: map_3$(?s:.*)^ +fired +tried +ms  rule$(?s:.*) fold_constants$",
    4: r"^define void @map_3",
    5: r"^store\(global1, r\d+, True, \(load\(global0",
    6: r"^  global0: float32\[3\]$",
    7: r"^\s*\.globl\s+_?map_3$",
}


@pytest.mark.parametrize("level", range(8))
def test_each_level_adds_its_own_lines(level, run_fresh):
    code = "from loomgrad import Tensor; print((Tensor([1.0, 2.0, 3.0]) * 3).tolist())"
    done = run_fresh(code, DEBUG=str(level))
    shown = [at for at, line in FIRST_SHOWN_AT.items() if re.search(line, done.stderr, re.M)]
    assert shown == list(range(1, level + 1))
    assert done.stdout == "[3.0, 6.0, 9.0]\n"


def test_replays_and_copies_are_timed_in_aligned_lines(capsys):
    @TinyJit
    def step(x):
        return ((x @ x).contiguous() + 1).to("CPU:1")

    x = Tensor.ones(32, 32).contiguous().realize()
    for _ in range(3):
        step(x)
    GlobalCounters.reset()
    with Context(DEBUG=2), collect_events() as events:
        assert step(x).tolist() == [[33.0] * 32] * 32
    launches = [event for event in events if isinstance(event, Launched)]
    assert [launch.name.split("_")[0] for launch in launches] == ["contraction", "copy"]
    assert GlobalCounters.global_ops == launches[0].flops == 2 * 32**3 + 32**2
    assert GlobalCounters.global_mem == sum(launch.nbytes for launch in launches)
    assert GlobalCounters.time_sum_s == pytest.approx(sum(launch.seconds for launch in launches))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2
    assert len({(line.index(" us "), line.index("GB/s")) for line in lines}) == 1


def test_nothing_is_logged_or_timed_unless_asked():
    def double(x):
        return x + x

    clear_caches()
    with collect_events() as events:
        graph_rewrite(UOp.variable("n", 0, 9) * 2, PatternMatcher([(UPat.var("x") * 2, double)]))
        y = Tensor([1.0]) + 1
        assert line_of(y.uop.src[0]) is None
        y.realize()
    assert events
    assert not [event for event in events if isinstance(event, Rewritten | Launched)]
    assert double not in rule_counts


def test_counts_go_by_a_symbolic_sizes_value():
    x = Tensor.ones(64, 8).contiguous().realize()
    with Context(DEBUG=2), collect_events() as events:
        (x[: Variable("n", 1, 64).bind(5)] * 3).realize()
    counts = [(each.flops, each.nbytes) for each in events if isinstance(each, Launched)]
    assert counts == [(5 * 8, 2 * 5 * 8 * 4)]


def test_different_kernels_are_printed_with_different_names(capsys):
    x = Tensor([1.0] * 1013)
    with Context(DEBUG=2):
        for method in x.sin, x.exp, x.sin:
            method().realize()
    names = [line.split("GB/s  ")[1] for line in capsys.readouterr().err.splitlines()]
    assert names == ["map_1013", "map_1013 #2", "map_1013"]


def test_each_further_recording_has_its_reason():
    state = {"scale": 2}

    @TinyJit
    def step(x, shift=0):
        return x * state["scale"] + shift

    def reasons(*args, **kwargs):
        with collect_events() as events:
            for _ in range(3):
                step(*args, **kwargs)
        return [each.reason for each in events if isinstance(each, Recorded)]

    x = Tensor([1.0, 2.0])
    assert reasons(x) == [None]
    assert reasons(x) == []
    state["scale"] = 3
    assert reasons(x) == ["`scale` has changed"]
    assert reasons(x, shift=1) == ["argument shift is 1, and was absent"]
    with Tensor.train():
        assert reasons(x, shift=1) == ["TRAINING is 1, and was 0"]
        assert reasons(Tensor([1.0] * 3), shift=1) == [
            "argument 1 is float32[3] on CPU, and was float32[2] on CPU"
        ]


def test_joining_attention_s_heads_adds_no_work():
    q, k, v = (Tensor.rand(1, 12, 32, 64).realize() for _ in "qkv")
    counts = []
    for view in (lambda x: x), (lambda x: x.transpose(1, 2).reshape(32, 768)):
        GlobalCounters.reset()
        (view(q.scaled_dot_product_attention(k, v)) * 2).realize()
        counts.append((GlobalCounters.global_ops, GlobalCounters.global_mem))
    assert counts[0] == counts[1]
    assert 1 <= counts[0][0] / (4 * 12 * 32 * 32 * 64) < 1.1


@pytest.mark.parametrize("norm", [Tensor.softmax, Tensor.layernorm])
def test_a_norm_of_joined_axes_counts_as_one_of_a_plain_row(norm):
    x = Tensor.rand(4, 6, 4).realize()
    plain = Tensor(x.numpy().transpose(0, 2, 1).reshape(4, 24)).realize()
    results = []
    for rows in x.transpose(1, 2).reshape(4, 24), plain:
        GlobalCounters.reset()
        results.append((norm(rows).realize(), GlobalCounters.global_ops))
    np.testing.assert_allclose(results[0][0].numpy(), results[1][0].numpy(), atol=1e-6)
    assert results[0][1] == results[1][1]
