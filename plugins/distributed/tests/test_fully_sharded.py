"""Fully sharded training: real jobs, and rehearsals that show its memory and its order of steps."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import loomgrad_distributed as distributed
from loomgrad import Device, GlobalCounters, Tensor, TinyJit, checkpoint, nn
from loomgrad.extend import Invoke, Scheduled, clear_caches, collect_events

WIDTH, DEPTH, RANKS = 1024, 24, 8
LAYER_BYTES = 4 * WIDTH * WIDTH


def test_sharded_training_follows_one_process(launch, tmp_path):
    checks = ["training", "refusals"]
    assert launch(2, "sharded.py", tmp_path, *checks).stdout.split() == checks


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="NCCL's bindings are for Linux")
def test_ragged_batches_and_files_on_a_stand_in_for_nccl(launch, tmp_path):
    checks = ["ragged", "tools", "loading", "pretrained", "recordings", "checkpoints"]
    assert launch(2, "nccl_stand_in.py", "sharded.py", tmp_path, *checks).stdout.split() == checks


@pytest.mark.extended
def test_killed_ranks_on_separate_networks_lose_nothing_that_was_saved(launch, tmp_path):
    if not os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") and subprocess.call(
        "PATH=$PATH:/usr/sbin unshare --map-root-user --net ip link set lo up", shell=True
    ):
        pytest.skip("this user cannot make network namespaces")

    def losses(ranks, name, last, way):
        done = launch(
            ranks, "resuming.py", tmp_path / name, last, way, check=False, apart=ranks > 1
        )
        assert (done.returncode == 0) == (way == "whole"), done.stdout + done.stderr
        found = re.findall(r"^loss (\d+) (\S+)$", done.stdout, re.MULTILINE)
        return {int(number): float(loss) for number, loss in found}

    alone = losses(1, "alone", 6, "whole")
    for ranks, last, way, steps in [
        (4, 3, "in-its-file", [1, 2, 3]),
        (2, 4, "before-the-record", [3, 4]),
        (2, 5, "in-a-step", [4]),
        (1, 6, "whole", [5, 6]),
    ]:
        found = losses(ranks, "run", last, way)
        assert list(found) == steps
        np.testing.assert_allclose(list(found.values()), [alone[at] for at in steps], rtol=1e-5)


@pytest.fixture
def rehearsal(monkeypatch):
    monkeypatch.setattr(distributed.world, "_job", None)
    monkeypatch.setattr(Device, "DEFAULT", Device.DEFAULT)
    distributed.rehearse(RANKS)


def deep_step(layer, passes=1, trained=DEPTH):
    weights = distributed.shard([Tensor.rand(WIDTH, WIDTH) for _ in range(DEPTH)])
    optimizer = nn.optim.SGD(weights[:trained])

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        for number in range(passes):
            y = x + number
            for weight in weights:
                y = layer(y, weight).tanh()
            y.sum().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize(
    ("layer", "passes", "trained"),
    [
        (lambda x, w: x @ w.T, 2, DEPTH),
        (lambda x, w: (w.half() @ x.T).T, 1, DEPTH),
        (checkpoint(lambda x, w: (x @ w).tanh()), 1, 1),
    ],
)
def test_no_rank_ever_holds_the_model(rehearsal, layer, passes, trained):
    GlobalCounters.reset()
    before, step = GlobalCounters.mem_used, TinyJit(deep_step(layer, passes, trained))
    for _ in range(2):
        step(Tensor.empty(4, WIDTH).realize())
    shards = 3 * DEPTH * LAYER_BYTES / RANKS  # weights, and gradients before and after a pass
    assert GlobalCounters.mem_peak - before < shards + 8 * LAYER_BYTES < DEPTH * LAYER_BYTES


def test_collectives_overlap_kernels_in_one_order_for_any_batch(rehearsal):
    step, orders = deep_step(Tensor.matmul), []
    clear_caches()
    for rows in (1, 300):
        with collect_events() as events:
            step(Tensor.empty(rows, WIDTH).realize())
        steps = max((x.schedule.steps for x in events if isinstance(x, Scheduled)), key=len)
        orders.append([each.name if isinstance(each, Invoke) else None for each in steps])
    few, names = orders
    assert list(filter(None, few)) == list(filter(None, names))

    def overlaps(name):
        starts = [at for at, each in enumerate(names) if each == name]
        return [None in names[at : names.index(f"{name}, finished", at)] for at in starts]

    for middle in range(2, DEPTH - 5):
        assert overlaps(f"all_gather {middle}") == [True, True]
        assert overlaps(f"reduce_scatter {middle}") == [True]
