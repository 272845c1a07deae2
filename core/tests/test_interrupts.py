"""Wherever Ctrl-C arrives, tensors hold what some first part of the program would have left."""

import signal
import sys
import threading

import numpy as np
import pytest

from loomgrad import Context, Tensor, TinyJit
from loomgrad.extend import clear_caches
from loomgrad.runtime.interrupts import Uninterrupted

# Unlike a real signal, the hook below also fires as a generator is closed, where it is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """It is ignored in a process that a shell starts in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(work, moment, within=""):
    """Sends Ctrl-C at one of the moments when Python looks for it. Returns how many it saw."""
    moments = 0

    def watch(frame, event, argument):
        nonlocal moments
        moments += event in ("call", "c_return") and within in frame.f_code.co_filename
        if moments == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    return moments


def interrupt_a_step(wrap, earlier_calls, moment):
    counts, total = Tensor([1, 2, 3]).realize(), Tensor([0]).realize()

    def write():
        counts[1:] = counts[1:] + 1
        total.assign(total + counts.sum())
        Tensor.realize(counts, total)

    step = wrap(write)
    for _ in range(earlier_calls):
        step()
    reader, old_counts, old_total = counts * 1, counts.tolist(), total.item()
    moments = interrupt(step, moment)

    new_counts = np.add(old_counts, [0, 1, 1]).tolist()
    found = counts.tolist(), total.item()
    assert found in [
        (old_counts, old_total),
        (new_counts, old_total),
        (new_counts, old_total + sum(new_counts)),
    ]
    step(), step()
    assert total.item() == found[1] + 2 * sum(found[0]) + 6
    assert reader.tolist() == old_counts
    return moments


def from_cold(function):
    clear_caches()
    return Context(CACHELEVEL=0)(function)


@pytest.mark.parametrize(
    ("wrap", "earlier_calls", "trials"),
    [
        pytest.param(lambda function: function, 0, 300, id="plain"),
        pytest.param(from_cold, 0, 25, id="compile"),
        pytest.param(TinyJit, 1, 300, id="recording"),
        pytest.param(TinyJit, 2, 300, id="replay"),
    ],
)
def test_at_any_moment_of_a_step(wrap, earlier_calls, trials):
    moments = min(interrupt_a_step(wrap, earlier_calls, None) for _ in range(2))
    for moment in range(1, moments, moments // trials + 1):
        interrupt_a_step(wrap, earlier_calls, moment)


def test_at_any_moment_in_llvm_s_bindings():
    def trial(moment):
        pending = Tensor([1]) + 1
        moments = interrupt(from_cold(pending.realize), moment, within="llvmlite")
        assert pending.item() == 2
        return moments

    for moment in range(1, min(trial(None), trial(None))):
        trial(moment)


def test_during_a_kernel():
    ones = Tensor.ones(512, 512).contiguous().realize()
    total = Tensor.zeros(512, 512).contiguous().realize()
    step = TinyJit(lambda: total.assign(total + ones @ ones))
    step(), step()
    calls = 2
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        while calls < 5000:
            step()
            calls += 1
    assert np.unique(total.numpy()).tolist() in ([512 * calls], [512 * (calls + 1)])


def test_the_first_is_held_back_and_the_second_is_not():
    reached = []
    for count in (1, 2):
        with pytest.raises(KeyboardInterrupt), Uninterrupted():
            for _ in range(count):
                signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_no_python_code_runs_as_buffers_and_nodes_die():
    """A Ctrl-C that is raised in a finalizer is printed and dropped."""
    doomed, calls = [(Tensor([1.0]) * 2).realize(), Tensor([1.0]).exp() + 12345], []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    doomed.clear()
    sys.setprofile(None)
    assert not calls
