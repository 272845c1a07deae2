"""The emulator's process: its memory, its faults and its end."""

import os
import select
import signal

import pytest

from loomgrad.backend import DeviceError
from loomgrad_dsp.simulator.emulator import find_qemu

KERNELS = """
        from loomgrad.backend import Signature
        device = Device.default
        def load(body):
            text = 'extern "C" void entry(volatile int** words) { %s }' % body
            return device.runtime.load(device.compiler.compile(text), Signature("mine", (), (), ()))
"""
FOREVER = 'for (;;) asm volatile("");'


def test_a_missing_emulator_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DeviceError, match="qemu-hexagon on PATH"):
        find_qemu()


def test_memory_code_and_interruptions(simulated):
    simulated(
        KERNELS
        + """
        import signal, threading
        assert device.info.simulated and device.info.priority is None
        allocator, runtime = device.allocator, device.runtime

        with pytest.raises(MemoryError, match="over the limit"):
            Tensor.ones(2**30 + 1, dtype="int8").contiguous().realize()
        quarters = [allocator.allocate(1 << 29) for _ in range(3)]
        with pytest.raises(MemoryError, match="32-bit addresses"):
            allocator.allocate(1 << 29)
        for at in (0, 2, 1):
            allocator.free(quarters[at])
        allocator.allocate(7 << 28)  # the gaps have been joined

        word, found = allocator.allocate(4), np.zeros(1, np.int32)
        for value in (1, 2):  # each is unloaded before the next, which may get its address
            runtime.launch(load(f"*words[0] = {value};"), [word], [])
            allocator.copy_out(found.data, word)
            assert found == value

        # After Ctrl-C the kernel goes on, and the next use waits for it.
        waits = load("*words[0] = 3; while (*words[0] == 3) {} *words[0] += 1;")
        shared = memoryview(allocator.emulator.memory)[word.offset : word.end].cast("i")
        def interrupt():
            while shared[0] != 3:
                os.sched_yield()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            runtime.launch(waits, [word], [])
        shared[0] = 10
        allocator.copy_out(found.data, word)
        assert found == 11

        if (child := os.fork()) == 0:
            with pytest.raises(DeviceError, match="forked"):
                allocator.copy_out(found.data, word)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

        os.environ["LOOM_DSP_TIMEOUT"] = "soon"
        with pytest.raises(DeviceError, match="LOOM_DSP_TIMEOUT=soon is not valid"):
            runtime.launch(waits, [word], [])
        del os.environ["LOOM_DSP_TIMEOUT"]

        crash = load("*(volatile int*)4 = 0;")
        for use in (lambda: runtime.launch(crash, [], []), lambda: Tensor([1]).realize()):
            with pytest.raises(DeviceError, match="died of SIGSEGV while running mine"):
                use()
        """
    )


def test_a_kernel_that_never_ends_is_stopped(simulated):
    simulated(
        KERNELS
        + f"""
        endless = load({FOREVER!r})
        os.environ["LOOM_DSP_TIMEOUT"] = "0.05"
        with pytest.raises(DeviceError, match="SIGKILL after 0.05 s .* while running mine"):
            device.runtime.launch(endless, [], [])
        assert device.allocator.emulator.process.returncode == -9
        """
    )


def test_the_emulator_outlives_its_thread_but_not_its_parent(simulated):
    script = f"""
        import signal, threading
        opener = threading.Thread(target=lambda: Device.default)
        opener.start(), opener.join()
        {KERNELS}
        word, emulator = device.allocator.allocate(4), device.allocator.emulator
        endless = load('*words[0] = 1; {FOREVER}')
        threading.Thread(target=device.runtime.launch, args=(endless, [word], [])).start()
        while not emulator.memory[word.offset]:
            os.sched_yield()
        print(emulator.process.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    emulator = int(simulated(script, status=-signal.SIGKILL))
    try:
        handle = os.pidfd_open(emulator)
    except ProcessLookupError:
        return
    with open(handle):
        if not select.select([handle], [], [], 60)[0]:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            pytest.fail("the emulator was left running")
