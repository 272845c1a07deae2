"""BEAM, on the interpreter, which refuses any access out of bounds. Its clock is made up."""

import dataclasses

import numpy as np
import pytest

from loomgrad import Context, Device, Tensor, TinyJit, Variable
from loomgrad.extend import Built, Searched, clear_caches, collect_events
from loomgrad.kernels import pipeline
from loomgrad.runtime import autotune


@pytest.fixture
def events(monkeypatch, tmp_path):
    """On this clock, a function is the faster the more workgroups it has."""
    runtime, costs = Device["PYTHON"].runtime, []
    launch = runtime.launch

    def counted(function, buffers, scalars):
        costs.append(1 / function[0].groups)
        launch(function, buffers, scalars)

    def time(work):
        costs.clear()
        work()
        return sum(costs)

    monkeypatch.setattr(runtime, "launch", counted)
    monkeypatch.setattr(runtime, "time", time)
    clear_caches()
    with Context(DEVICE="PYTHON", CACHE_DIR=tmp_path), collect_events() as heard:
        yield heard
    clear_caches()


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def whole(*shape, below=4):
    return np.random.default_rng(0).integers(below, size=shape).astype(np.float32)


ROWS = whole(8, 256)


def test_without_beam_no_alternative_is_built(events, monkeypatch):
    shared = pipeline.shared_proposals

    def only_the_first(kernel, target):
        yield next(shared(kernel, target))
        pytest.fail("an alternative was asked for")

    monkeypatch.setattr(pipeline, "shared_proposals", only_the_first)
    assert Tensor(ROWS).sum(1).tolist() == ROWS.sum(1).tolist()
    assert not of_kind(events, Searched)


@pytest.mark.parametrize("width", [2, 4])
def test_the_fastest_runs_and_the_trials_leave_the_data_alone(events, width):
    rows, total = whole(64, 1024), Tensor(np.ones(64, np.float32)).realize()
    with Context(BEAM=width):
        total.assign(total + Tensor(rows).sum(1)).realize()
    assert total.tolist() == (rows.sum(1) + 1).tolist()
    (searched,) = of_kind(events, Searched)
    groups = [each.sources[0].signature.groups for each in searched.candidates]
    assert len(groups) == width
    assert searched.winner == groups.index(max(groups)) == (0 if width == 2 else 3)
    assert of_kind(events, Built) == [searched.candidates[searched.winner]]


def test_the_choice_is_kept_on_disk_for_its_device(events, monkeypatch):
    def searches_so_far():
        clear_caches()
        with Context(BEAM=4):
            Tensor(ROWS).sum(1).realize()
        return len(of_kind(events, Searched))

    assert [searches_so_far(), searches_so_far()] == [1, 1]
    first, second = of_kind(events, Built)
    assert first == second
    device = Device["PYTHON"]
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, description="another"))
    assert searches_so_far() == 2


def test_jitbeam_searches_only_what_is_recorded(events):
    summed, counts = TinyJit(lambda x: x.sum(1)), []
    with Context(JITBEAM=4):
        for _ in range(2):
            summed(Tensor(ROWS))
            counts.append(len(of_kind(events, Searched)))
    assert counts == [0, 1]
    built = len(of_kind(events, Built))
    assert summed(Tensor(ROWS * 2)).tolist() == (ROWS * 2).sum(1).tolist()
    assert len(of_kind(events, Built)) == built


def test_trial_indices_spread_over_their_table(events):
    table, picks = whole(50, 64), np.array([3, -1, 7] * 40, np.int32)
    with Context(BEAM=2):
        assert Tensor(table)[Tensor(picks)].sum(1).tolist() == table[picks].sum(1).tolist()
    built = of_kind(events, Searched)[0].candidates[0]
    (memory,) = (each for each in built.kernel.buffers if each.dtype.is_int)
    trial = autotune._filled(built, memory).to_array(picks.shape, picks.dtype)
    assert 0 <= trial.min() and trial.max() < 50 and len(set(trial)) > 25


@pytest.mark.parametrize("latest_start", [56, 200])
def test_variables_are_tried_at_their_bounds_if_those_fit_together(events, latest_start):
    start, count = Variable("start", 0, latest_start).bind(5), Variable("count", 1, 200).bind(9)
    with Context(BEAM=2):
        got = Tensor(ROWS)[:, start : start + count].sum(1).tolist()
    assert got == ROWS[:, 5:14].sum(1).tolist()
    assert len(of_kind(events, Searched)) == (latest_start + 200 <= 256)


def test_with_no_memory_for_trials_the_first_candidate_runs(events):
    x = Tensor(ROWS).realize()
    with Context(BEAM=4, MAX_BUFFER_SIZE=1000):
        assert x.sum(1).tolist() == ROWS.sum(1).tolist()
    assert not of_kind(events, Searched)


def _set_rows(table, picks, rows):
    table[picks] = rows
    return table


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (lambda x: x.sum(0), [whole(700, 8)]),
        (lambda x: x.sum(1), [whole(3, 1027)]),
        (lambda a, b: a @ b, [whole(17, 40), whole(40, 20)]),
        (_set_rows, [whole(9, 8), whole(70, below=9).astype(np.int32), whole(70, 8)]),
    ],
    ids=["columns", "rows", "product", "scatter"],
)
def test_every_candidate_gives_the_result(events, monkeypatch, function, operands):
    expected = function(*[each.copy() for each in operands]).tolist()
    for position in range(1, 6):
        clear_caches()
        monkeypatch.setattr("loomgrad.runtime.kernel_cache.autotune", lambda built, _: built[-1])
        with Context(BEAM=position):
            assert function(*map(Tensor, operands)).tolist() == expected
    assert len({built.sources for built in of_kind(events, Built)}) > 1
