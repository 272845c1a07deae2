"""Starting a worker, and losing it."""

import io
import json
import os
import pickle
import shlex
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from loomgrad import Device
from loomgrad.backend import Builder, DeviceError, dtypes, lower, scratch
from loomgrad.extend import from_wire, to_wire, wire_version
from loomgrad_remote import host, link, protocol
from loomgrad_remote.protocol import Failure, FrameReader, ProtocolError, frame

GREETING = frame((protocol.GREETING, None, wire_version()))


@pytest.fixture
def start():
    """Connects apart from this process's own REMOTE."""
    with ExitStack() as stack:
        yield lambda *command: stack.enter_context(closing(link.Link(command, 300)))


@pytest.fixture
def saying(tmp_path):
    """A command that writes these bytes, and then runs a script in the place of a worker."""

    def command(data, then="exec cat > /dev/null 3>&1"):
        (tmp_path / "said").write_bytes(data)
        return "sh", "-c", f'cat "$0"; {then}', str(tmp_path / "said")

    return command


def start_blocking(remote):
    """Launches the kernel that the rigged worker runs until it is released."""
    target, b = remote.target(0), Builder("custom_blocking")
    b.write(scratch(dtypes.int32, 1), 0, b.group.cast(dtypes.int32))
    program, runtime = lower(b.finish(), target), remote.runtime(0)
    text = remote.code_generator(target).render(program)
    function = runtime.load(text.encode(), program.signature)
    runtime.launch(function, [remote.allocator(0).allocate(256)], [])
    return runtime


def test_a_worker_that_inherits_remote_uses_its_own_device(start, monkeypatch):
    inherited = {"LOOM_DEVICE": "remote:1", "DEV": "REMOTE", "REMOTE": "1", "LOOM_REMOTE": "env"}
    for name, value in (inherited | {"NULL": "1", "PATH": os.defpath}).items():
        monkeypatch.setenv(name, value)
    noisy = "sh", "-c", 'printf "Last login: \\367 today"; exec "$@"', "sh"
    remote = host.RemoteHost(start(*noisy))
    (info,) = remote.devices
    assert (info.description[:5], info.priority, info.partitions) == ("NULL:", None, 1024)
    remote.link.process.stdin.close()
    assert remote.link.process.wait() == 0


def test_only_equal_remotes_share_keys_on_disk(start, monkeypatch):
    def toolchain(remote):
        return remote.code_generator(remote.target(0)).toolchain

    monkeypatch.setenv("LOOM_DEVICE", "NULL:1000")
    first = host.RemoteHost(start("env"))
    assert first.devices[0].partitions == 24
    assert toolchain(first) == toolchain(host.RemoteHost(start("env")))
    monkeypatch.setenv("LOOM_DEVICE", "PYTHON")
    assert toolchain(first) != toolchain(host.RemoteHost(start("env")))


def test_the_search_for_a_default_does_not_connect(tmp_path):
    program = (
        "import sys; from loomgrad.runtime import device; from loomgrad.plugin import host\n"
        "entries = host.backend_entries()\n"
        "host.backend_entries = lambda: {'REMOTE': entries['REMOTE']}\n"
        "try: device.Device.DEFAULT\n"
        "except Exception as error: print(error, 'loomgrad_remote.link' in sys.modules)"
    )
    env = {"LOOM_REMOTE": shlex.join(["sh", "-c", 'touch "$0"', str(tmp_path / "started")])}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed.startswith("there is no device to compute on")
    assert printed.endswith("False\n")
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("command", "timeout", "message"),
    [
        (" ", "", "set LOOM_REMOTE to a command"),
        ("env 'X", "", "is not a command: No closing quotation"),
        ("env", "soon", "LOOM_REMOTE_TIMEOUT='soon' is not valid"),
        ("env PATH=/nowhere", "", r"(?s)not on the PATH.*loomgrad-remote-worker.*No such file"),
        ("sh -c 'echo Permission denied >&2; exit 255'", "", "(?s)status 255.*Permission denied"),
    ],
)
def test_a_bad_command_is_explained(monkeypatch, command, timeout, message):
    monkeypatch.setattr(host, "_connected", [])
    monkeypatch.setenv("LOOM_REMOTE", command)
    monkeypatch.setenv("LOOM_REMOTE_TIMEOUT", timeout)
    with pytest.raises(DeviceError, match=message):
        host.connect()


def test_other_versions_are_refused(start, saying, monkeypatch):
    with pytest.raises(DeviceError, match=r"has loomgrad 9\.9, and this machine has 0\."):
        start(*saying(frame((protocol.GREETING, None, "9.9"))))
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "PROTOCOL_VERSION", 2)
        newer = frame(())
    with pytest.raises(DeviceError, match="speaks protocol 2, and this side 1"):
        start(*saying(newer))


def test_a_command_that_only_chatters_is_given_up(saying, monkeypatch):
    monkeypatch.setattr(link, "_START_SECONDS", 0)
    with pytest.raises(DeviceError, match="silent for 1 s"):
        link.Link(saying(b"", "while sleep 0.1; do echo hello; done"), 1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (frame((2, None, 5))[:-1] + b"x", "damaged"),
        (frame((2, None)), "could not be read"),
        (frame((2, ["SystemExit", "no"], None)), "no$"),
    ],
)
def test_a_bad_reply_is_a_device_error(start, saying, tmp_path, reply, message):
    (tmp_path / "said.next").write_bytes(reply)
    worker = start(*saying(GREETING, 'head -c 1 > /dev/null; cat "$0.next"; exec sleep 600'))
    with pytest.raises(DeviceError, match=message):
        worker.ask("devices")


def test_frames_are_found_among_stray_output_however_it_is_split():
    stream = io.BytesIO(b"hi \xf7" + frame([1], b"a") + b"\xf7\xfflo" + frame([2]) + b"bye")
    stray = bytearray()
    frames = FrameReader(lambda _: stream.read(1), stray.extend)
    assert [frames.next(), frames.next()] == [([1], b"a"), ([2], b"")]
    with pytest.raises(EOFError):
        frames.next()
    assert stray == b"hi \xf7\xf7\xfflobye"
    with pytest.raises(ProtocolError, match="damaged"):
        FrameReader(io.BytesIO(frame([1], b"a\nb").replace(b"a\n", b"a\r\n")).read, id).next()
    assert type(Failure("KeyboardInterrupt", "").error()) is DeviceError


@pytest.mark.parametrize(
    "rows",
    [
        [["record", "invoke", "name", None, None, None]],
        [["record", "os.system", "true"]],
        [["eval", "1"]],
        [["given", 0]],
        [["dtype", "__class__"]],
        [["op", "__class__"]],
        [["whole", {"a": 1}]],
        [["tuple"], ["tuple", [-1]]],
        [["op", "RESULT"], ["dtype", "int32"], ["node", [0], [1], 0, None]],
        [["tuple"], *[["tuple", [n], [n]] for n in range(60)], ["frozenset", [60]]],
        [["tuple"], *[["tuple", [n]] for n in range(1000)], ["frozenset", [1000]]],
    ],
)
def test_only_plain_data_is_read(rows):
    with pytest.raises(DeviceError, match="not plain data"):
        from_wire(json.dumps(rows).encode())


def test_damaged_data_is_refused_or_read(mutants):
    b = Builder("function", 4)
    b.write(scratch(dtypes.int32, 4), b.group, b.group.cast(dtypes.int32) * 3)
    program = lower(b.finish(), Device["CPU"].target)
    text = to_wire(program)
    assert from_wire(text) == program
    refused = 0
    for damaged in (pickle.dumps(program.index_dtype), *mutants(text, 200)):
        try:
            from_wire(damaged)
        except DeviceError:
            refused += 1
    assert refused > 100
    with pytest.raises(DeviceError, match="cannot be sent"):
        to_wire((print,))


def test_a_killed_worker_leaves_its_last_words(start, rigged_worker, tmp_path, wait_until):
    worker = start(
        "sh", "-c", 'echo last words >&2; exec "$@"', "sh", *rigged_worker, str(tmp_path)
    )
    runtime = start_blocking(remote := host.RemoteHost(worker))
    wait_until((tmp_path / "blocked").exists)
    threading.Timer(0.1, worker.process.kill).start()
    for use in runtime.synchronize, lambda: remote.allocator(0).allocate(256):
        with pytest.raises(DeviceError, match=r"(?s)no connection.*signal 9.*last words"):
            use()


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_silent_link_is_an_error(start, saying, is_writing):
    remote = start(*saying(GREETING, "exec sleep 600"))
    remote.timeout = 1
    with pytest.raises(DeviceError, match="silent for 1 s"):
        remote.tell("copy_in", 2, payload=bytes(17 << 20)) if is_writing else remote.ask("devices")
    assert remote.process.poll() is not None


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_link_that_dies_one_way_is_an_error(start, relay, direction):
    remote = start(*relay.command, "env", "LOOM_DEVICE=NULL")
    remote.ask("devices")
    relay.cut(direction)
    remote.timeout = 1
    with pytest.raises(DeviceError, match="silent for 1 s"):
        remote.ask("devices")


@pytest.mark.extended
def test_a_kernel_may_outlast_the_timeout(start, relay, rigged_worker, wait_until):
    def release():
        wait_until(lambda: relay.heartbeats() - before > 1.5 * 5 / protocol.HEARTBEAT_SECONDS)
        (relay.folder / "release").touch()

    worker = start(*relay.command, *rigged_worker, str(relay.folder))
    runtime = start_blocking(host.RemoteHost(worker))
    worker.timeout, before = 5, relay.heartbeats()
    threading.Thread(target=release, daemon=True).start()
    runtime.synchronize()
    assert (relay.folder / "release").exists()


def test_when_ssh_dies_the_worker_ends_in_the_middle_of_a_kernel(
    start, ssh, rigged_worker, tmp_path, wait_until
):
    os.mkfifo(tmp_path / "held")
    holding = [
        "/bin/sh",
        "-c",
        'exec "$@" 9> "$0"',
        tmp_path / "held",
        *rigged_worker[2:],
        tmp_path,
    ]
    held = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    worker = start(*ssh, shlex.join(map(str, holding)))
    runtime = start_blocking(host.RemoteHost(worker))
    wait_until((tmp_path / "blocked").exists)
    worker.process.terminate()
    with pytest.raises(DeviceError, match="no connection to `ssh "):
        runtime.synchronize()
    os.set_blocking(held, True)
    assert os.read(held, 1) == b""  # once the worker has exited
    os.close(held)


def test_a_kernel_with_too_many_registers_is_built_again(relay, tmp_path):
    code = """if True:
        import numpy as np
        from loomgrad import Tensor
        x = np.random.default_rng(0).integers(4, size=(40, 40)).astype(np.float32)
        product, twice = Tensor(x) @ Tensor(x), Tensor(x[1:]) * 2
        Tensor.realize(product, twice)
        print((product.numpy() == x @ x).all(), (twice.numpy() == x[1:] * 2).all())
    """
    worker = sys.executable, str(Path(__file__).with_name("programs") / "crowded_worker.py")
    variables = {"LOOM_DEVICE": "REMOTE", "LOOM_REMOTE": shlex.join([*relay.command, *worker])}
    variables["LOOM_CACHE_DIR"] = str(tmp_path / "cache")
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert printed.split() == [b"True", b"True"]
    loading = [each for each in relay.commands() if each in ("load", "most_threads")]
    assert loading == ["load", "load", "most_threads", "load", "most_threads"]
