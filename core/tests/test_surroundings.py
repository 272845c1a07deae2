"""Settings, devices, threads and processes."""

import gc
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

from loomgrad import Context, Device, GlobalCounters, Tensor, dtypes
from loomgrad.helpers import DEBUG, TRAINING
from loomgrad.nn.state import safe_save
from loomgrad.plugin import host

COMPUTE = "from loomgrad import Tensor; t = Tensor([2]) * 4; print(t.device, t.item())"


def test_other_programs_variables_are_ignored(run_fresh):
    done = run_fresh(COMPUTE, DEBUG="true", JIT="yes", NULL="/dev/null", DEFAULT_FLOAT="left")
    assert (done.stdout, done.stderr) == ("CPU 8\n", "")


@pytest.mark.parametrize("variables", [{"NULL": "1"}, {"DEV": "null"}])
def test_bare_names_choose_the_device(run_fresh, variables):
    assert run_fresh(COMPUTE, LOOM_DEVICE="", **variables).stdout == "NULL 0\n"


def test_a_bad_setting_lists_the_choices(run_fresh):
    done = run_fresh(COMPUTE, check=False, LOOM_DEBUG="true")
    assert "LOOM_DEBUG='true' is not valid: expected 0, 1, 2" in done.stderr


def test_a_missing_device_names_the_folder_to_install(monkeypatch):
    monkeypatch.setattr(host, "backend_entries", dict)
    projects = Path(__file__).parents[2].glob("plugins/backend-*/pyproject.toml")
    for project in projects:
        (name,) = tomllib.loads(project.read_text())["project"]["entry-points"]["loomgrad.backends"]
        with pytest.raises(RuntimeError, match=f"`pip install ./plugins/{project.parent.name}`"):
            host.backend.__wrapped__(name)
    with pytest.raises(RuntimeError, match="loomgrad itself offers none"):
        Tensor([1], "QCOM")


def test_the_core_alone_imports_lightly_and_names_what_to_install(run_fresh):
    done = run_fresh(
        """
        import sys
        import loomgrad
        print({"safetensors", "tqdm", "ml_dtypes", "llvmlite", "urllib.request"} & set(sys.modules))
        import importlib.metadata
        importlib.metadata.entry_points = lambda group: ()
        loomgrad.Tensor([1]).sum().item()
        """,
        check=False,
        LOOM_DEVICE="",
    )
    assert done.stdout == "set()\n"
    assert "pip install ./plugins/backend-cpu" in done.stderr.splitlines()[-1]


def test_device_names():
    names = ["cpu", "CPU:0", "Cpu:1", "nv:2", "disk:Some/File"]
    assert [*map(Device.canonicalize, names)] == ["CPU", "CPU", "CPU:1", "CUDA:2", "DISK:Some/File"]
    with pytest.raises(RuntimeError, match="CPU and CPU:1"):
        Tensor([1]) + Tensor([1], "CPU:1")


def test_contexts_nest_and_unwind():
    with pytest.raises(ZeroDivisionError), Context(DEBUG=1, DEFAULT_FLOAT="HALF"):
        with Context(DEBUG=0):
            assert DEBUG < 1
            assert Tensor([1.0]).dtype is dtypes.float16
        assert DEBUG == 1
        raise ZeroDivisionError
    assert (DEBUG.value, dtypes.default_float) == (0, dtypes.float32)
    with pytest.raises(KeyError, match="NOOPT"):
        Context(UNHEARD_OF=1)


def test_buffer_cap():
    with Context(MAX_BUFFER_SIZE=100), pytest.raises(MemoryError, match="limit of 100"):
        Tensor.ones(26).realize()


def test_training_mode_belongs_to_its_thread():
    meeting = Barrier(2)

    def mode_during(training):
        with Tensor.train(training):
            meeting.wait(10)
            seen = Tensor.training, bool(TRAINING)
            meeting.wait(10)
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(mode_during, [True, False])) == [(True, True), (False, False)]


def test_threads_compute_from_one_lazy_tensor():
    shared = Tensor(np.arange(64, dtype=np.float32)) * 2

    def job(n):
        own = Tensor.zeros(64, requires_grad=True)
        (own * shared * n).sum().backward()
        return own.grad.sum().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(job, range(64))) == [4032 * n for n in range(64)]


def test_random_values_follow_the_order_of_calls():
    def draw(order):
        Tensor.manual_seed(7)
        pending = [Tensor.rand(3) for _ in range(3)]
        Tensor.manual_seed(8)
        return {at: tuple(pending[at].tolist()) for at in order}

    assert draw([0, 1, 2]) == draw([2, 0, 1])
    assert len(set(draw([2, 1, 0]).values())) == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_and_keeps_its_writes(run_fresh):
    done = run_fresh(
        """
        import os, threading
        import numpy as np
        from loomgrad import Tensor, TinyJit

        big = Tensor(np.ones(1 << 20, np.float32))
        bump = TinyJit(lambda: big.assign(big + 1).max())
        [bump() for _ in range(3)]
        stop = threading.Event()

        def busy():
            while not stop.is_set():
                (Tensor([1]) + 1).item()

        threading.Thread(target=busy).start()
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(int(bump().item()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        stop.set()
        print(big.max().item())
        """,
        LOOM_THREADS="2",
    )
    assert done.stdout.split() == ["5", "5", "5", "4.0"]


def test_a_fork_waits_for_a_thread_that_makes_nodes_inside_the_engine(run_fresh):
    done = run_fresh(
        """
        import os, threading, time
        from loomgrad import UOp
        from loomgrad.runtime.device import engine_lock

        inside = threading.Event()

        def compiling():
            with engine_lock:
                inside.set()
                time.sleep(0.1)
                UOp.variable("new", 0, 1)

        threading.Thread(target=compiling).start()
        inside.wait()
        if not (child := os.fork()):
            os._exit(UOp.variable("newer", 0, 7).vmax)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    )
    assert done.stdout == "7\n"


def test_peak_memory():
    gc.collect()
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    Tensor(bytes(1000))
    assert (GlobalCounters.mem_used, GlobalCounters.mem_peak) == (before, before + 1000)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("module", ["loomgrad.tensor.jit.shape_guards", "loomgrad.nn.layers"])
def test_a_fork_waits_for_a_thread_that_imports_late(run_fresh, module):
    done = run_fresh(f"""
        import os, signal, sys, threading, time
        import loomgrad

        importing = threading.Event()

        def linger(event, arguments):
            if event == "import" and arguments[0] == {module!r} and not importing.is_set():
                importing.set()
                time.sleep(0.2)

        def work():
            double = loomgrad.TinyJit(lambda x: x * 2)
            return [double(loomgrad.nn.Linear(1, 1).weight).item() for _ in range(2)]

        sys.addaudithook(linger)
        threading.Thread(target=work).start()
        importing.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            work()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """)
    assert done.stdout.strip() == "0"


def test_bfloat16_weights_are_loaded_and_used_without_ml_dtypes(run_fresh, tmp_path):
    weights = {
        "small": Tensor([1.5, 2.5], dtype="bfloat16"),
        "large": Tensor.ones(1 << 16).bfloat16(),
    }
    safe_save(weights, path := tmp_path / "weights.safetensors")
    done = run_fresh(f"""
        import sys
        from loomgrad import nn
        weights = nn.state.safe_load({str(path)!r})
        small, large = (weights[name].to("CPU") for name in ("small", "large"))
        print((small * 0.1 + large[:2]).float().tolist(), "ml_dtypes" in sys.modules)
    """)
    assert done.stdout == "[1.1484375, 1.25] False\n"


def test_bfloat16_constants_round_to_the_nearest_even():
    bits = np.random.default_rng(0).integers(1 << 16, size=3000, dtype=np.uint32) << 16
    edges = np.uint32([0, 1 << 31, 0x7F7F0000, 0xFF7F0000, 0x7F800000, 0x00010000, 0x007F0000])
    values = (np.hstack([bits, edges])[:, None] + np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001])).ravel()
    with np.errstate(all="ignore"):
        wanted = values.view(np.float32).astype(dtypes.bfloat16.numpy).astype(float)
    got = map(dtypes.bfloat16.convert, values.view(np.float32).tolist())
    assert list(map(repr, got)) == list(map(repr, wanted.tolist()))
    assert dtypes.bfloat16.convert(1 + 2**-8 + 2**-40) == 1 + 2**-7
    assert dtypes.bfloat16.convert(-1.7e308) == -np.inf
