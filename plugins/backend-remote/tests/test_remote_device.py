"""Tensors on a REMOTE that is behind a relay, with 20 ms of delay."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from loomgrad.uop.ops import KernelInfo

from loomgrad import Context, Device, Tensor, TinyJit, UOp, nn, ops
from loomgrad.errors import CompileError, DeviceError, OutOfMemoryError
from loomgrad.extend import (
    Built,
    call_operation,
    clear_caches,
    collect_events,
    release_cached_memory,
)

double = ops.operation("remote_test_double")(lambda x: x + x)
unknown = ops.operation("remote_test_unknown")(lambda x: x + x + x)


def through(name, x):
    """A copy of `x`, by a custom kernel whose name may mean something to the rigged worker."""

    def kernel(out, given):
        i = UOp.range(given.shape[0], 0)
        return out[i].store(given[i]).end(i).sink(arg=KernelInfo(name=name))

    return Tensor.empty(*x.shape).custom_kernel(x, fxn=kernel)[0]


def built_by(function):
    clear_caches()
    with collect_events() as events:
        result = function()
    return result, [each for each in events if isinstance(each, Built)]


def training_step():
    Tensor.manual_seed(0)
    first, second = nn.Linear(8, 16), nn.Linear(16, 4)
    optimizer = nn.optim.SGD(nn.state.get_parameters([first, second]), lr=0.1, momentum=0.9)

    @TinyJit
    @Tensor.train()
    def step(x, labels):
        optimizer.zero_grad()
        loss = second(first(x).relu()).sparse_categorical_crossentropy(labels).backward()
        optimizer.step()
        return loss

    def on_batch(seed):
        random = np.random.default_rng(seed)
        x, labels = random.normal(size=(6, 8)), random.integers(4, size=6)
        return step(Tensor(x.astype(np.float32)), Tensor(labels.astype(np.int32))).item()

    return on_batch


def test_a_recorded_training_step_makes_one_round_trip_with_the_backends_own_kernels(remote):
    def train(step):
        return [step(seed) for seed in range(4)]

    with Context(DEVICE="CPU"):
        expected, native = built_by(lambda: train(local := training_step()) + train(local))
    step = training_step()
    losses, built = built_by(lambda: train(step))
    texts = [{x.text for each in events for x in each.sources} for events in (built, native)]
    assert texts[0] == texts[1]
    assert {"cpu gemm", "horizontal fusion"} <= {each.template for each in built}
    for seed in range(4):
        replies, sent = remote.replies(), len(remote.commands())
        losses.append(step(seed))
        assert remote.replies() == replies + 1
        work = [x for x in remote.commands()[sent:] if x not in ("allocate", "reuse", "drop")]
        assert work == ["copy_in", "copy_in", "replay", "copy_out"]
    assert losses == expected


def test_kernels_on_disk_are_not_built_again(remote, tmp_path):
    def asked():
        clear_caches()
        sent = len(remote.commands())
        with Context(SPEC=0, CACHE_DIR=tmp_path):
            assert (Tensor(np.ones((9, 9), np.float32)) @ Tensor.ones(9, 9)).sum().item() == 729
        return {"propose", "render"}.intersection(remote.commands()[sent:])

    assert [asked(), asked()] == [{"propose", "render"}, set()]


def test_memory_and_launches_need_no_reply(remote):
    (Tensor(np.ones(900, np.float32)) + 1).numpy()
    release_cached_memory("REMOTE")
    replies = remote.replies()
    results = [(Tensor(np.full(900, n, np.float32)) + 1).realize() for n in range(5)]
    del results[:4]
    release_cached_memory("REMOTE")
    assert results[0].tolist() == [5] * 900
    assert remote.replies() == replies + 1


def test_the_next_device_is_reached_without_the_client(remote):
    x = Tensor([1.0, 2.0]).realize()
    assert Device["REMOTE:1"].target == Device["REMOTE"].target
    sent = len(remote.commands())
    assert (x.to("REMOTE:1") * 3).tolist() == [3, 6]
    assert remote.commands()[sent:].count("copy_out") == 1
    with pytest.raises(DeviceError, match="has indices 0 to 63"):
        Device["REMOTE:64"]


def test_a_recording_may_span_local_and_remote_devices(remote):
    @TinyJit
    def spanning(x):
        there = x.cumsum(0).flip(0).cumsum(0).to("REMOTE")
        return there.cumsum(0).flip(0).cumsum(0).to("CPU")

    sent = len(remote.commands())
    for n in range(4):
        values = np.arange(40, dtype=np.int32) % (n + 2)
        expected = values.cumsum()[::-1].cumsum().cumsum()[::-1].cumsum()
        assert spanning(Tensor(values, device="CPU")).tolist() == expected.tolist()
    assert "replay" in remote.commands()[sent:]


def test_settings_reach_the_backend(remote):
    def template(**settings):
        with Context(**settings):
            _, (built,) = built_by(lambda: (Tensor(np.ones(77, np.float32)) + 1).realize())
        return built.template

    assert template() == "TC=1 ALLOW_TF32=0 IMAGE=0"
    assert template(TC=0, ALLOW_TF32=1, IMAGE=1) == "TC=0 ALLOW_TF32=1 IMAGE=1"
    assert template(NOOPT=1) == "plain loops"


def test_the_backends_claims_and_rewrites_apply(remote):
    x = Tensor([1.0, 2.0, 3.0])
    result, (built,) = built_by(lambda: (call_operation(double, x + 1) + 1).tolist())
    assert (result, built.template) == ([5, 7, 9], "the rig's claim")
    assert call_operation(unknown, x).tolist() == [3, 6, 9]
    assert x.atan().tolist() == [1, 8, 27]  # which the rig rewrites
    np.testing.assert_allclose(x.double().exp().numpy(), np.exp([1, 2, 3]), rtol=1e-14)


def test_kernels_are_timed_and_searched_by_the_worker(remote):
    values = np.arange(48 * 48, dtype=np.float32).reshape(48, 48) % 7
    with Context(BEAM=2, CACHELEVEL=0):
        assert (Tensor(values) @ Tensor(values)).tolist() == (values @ values).tolist()
    assert "start_timing" in remote.commands()
    read, time = [], Device.default.runtime.time
    assert time(
        lambda: read.append((time(Tensor.ones(3).contiguous().realize), Tensor([2]).item()))
    )
    assert read[0][0] > 0
    assert read[0][1] == 2


@pytest.mark.parametrize(("name", "kind"), [("refused", CompileError), ("failing", DeviceError)])
def test_a_failure_is_raised_at_the_next_wait_and_by_all_that_it_touched(remote, name, kind):
    x = Tensor([1.0, 2.0]).realize()
    lost, kept = through(name, x), x * 5
    Tensor.realize(lost, kept)
    later = (lost + 1).realize()
    with pytest.raises(DeviceError, match="the rig") as raised:
        Device.default.synchronize()
    assert raised.type is kind
    for each in lost, later, later, later.to("REMOTE:1"):
        with pytest.raises(kind, match="the rig"):
            each.numpy()
    assert kept.tolist() == [5, 10]
    del lost, later, each, raised
    gc.collect(1)
    again = [(x + 1).realize() for _ in range(4)]  # in the memory that was lost
    assert [each.tolist() for each in again] == [[2, 3]] * 4


def test_a_replay_that_was_skipped_loses_its_state(remote):
    state = Tensor([0.0, 0.0]).realize()

    @TinyJit
    def add(x):
        state.assign(state + through("passing", x) * 2).realize()

    for _ in range(3):
        sent = len(remote.commands())
        add(Tensor([1.0, 2.0]))
    assert state.tolist() == [6, 12]
    assert "replay" in remote.commands()[sent:]
    add(through("failing", Tensor([1.0, 2.0])).realize())
    add(Tensor([1.0, 2.0]))
    for _ in range(2):
        with pytest.raises(DeviceError, match="the rig fails"):
            state.numpy()
    state = Tensor([0.0, 0.0]).realize()
    add.reset()
    for _ in range(3):
        add(Tensor([1.0, 2.0]))
    assert state.tolist() == [6, 12]


def test_a_lack_of_memory_is_raised_and_frees_the_cache(remote):
    def megabytes(count):
        return Tensor.ones(count << 18).contiguous().realize()

    assert megabytes(14)[-1].item() == 1  # its memory stays cached
    with pytest.raises(OutOfMemoryError, match=r"cannot allocate 16,777,216 bytes \(the rig is"):
        megabytes(16)[-1].item()
    assert megabytes(16)[-1].item() == 1
    release_cached_memory("REMOTE")


def test_memory_functions_and_graphs_are_freed(remote):
    def alive():
        clear_caches()
        gc.collect()
        release_cached_memory("REMOTE")
        return remote.alive()

    before, jit = alive(), TinyJit(lambda x: x.cumsum(0).flip(0).cumsum(0))
    for _ in range(3):
        assert jit(Tensor(np.ones(5000, np.float32))).numpy()[1] == 9999
    during = remote.alive()
    assert all(during[kind] > before[kind] for kind in before), (before, during)
    del jit
    assert alive() == before


def test_memory_that_was_collected_in_a_cycle_can_be_reused(remote):
    cycle = [Tensor(np.ones(3000, np.float32)).realize()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert Tensor(np.full(3000, 2, np.float32)).realize().numpy().sum() == 6000


def test_threads_share_the_link(remote):
    def work(n):
        with Context(DEVICE="REMOTE"):
            return (Tensor(np.full(3 + n % 3, n, np.int32)) + 1).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(work, range(12))] == [[n + 1] * (3 + n % 3) for n in range(12)]


@pytest.mark.parametrize("is_writing", [False, True])
def test_ctrl_c_leaves_the_link_usable(remote, wait_until, is_writing):
    def interrupt():
        beats = remote.heartbeats()
        wait_until(lambda: remote.heartbeats() > beats + 1)
        os.kill(link.process.pid, signal.SIGINT)  # as a terminal would
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    for name in "blocked", "release":
        (remote.folder / name).unlink(missing_ok=True)
    link, x = Device.default.runtime._link, through("blocking", Tensor([1.0, 2.0])).realize()
    wait_until((remote.folder / "blocked").exists)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("loomgrad_remote.link._MOST_QUEUED_BYTES", 1000)
        threading.Thread(target=interrupt).start()
        Tensor(np.ones(1 << 18, np.float32)).realize() if is_writing else None
        x.numpy()
    signal.signal(signal.SIGINT, handler)
    (remote.folder / "release").touch()
    assert (x + 1).tolist() == [2, 3]


def test_a_forked_child_is_refused_and_harms_nothing(remote):
    x = Tensor([1, 2]).realize()
    if not (child := os.fork()):
        try:
            x.tolist()
        except DeviceError as error:
            os._exit(7 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert x.tolist() == [1, 2]
