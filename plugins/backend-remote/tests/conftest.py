import getpass
import io
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from loomgrad import Context, Device
from loomgrad_remote.host import connect
from loomgrad_remote.protocol import FrameReader

PROGRAMS = Path(__file__).with_name("programs")


class Relay:
    """A link with 20 ms of delay, whose traffic can be read."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [sys.executable, "-S", str(PROGRAMS / "relay.py"), str(folder), "0.02"]

    def messages(self, direction):
        frames, found = FrameReader(io.BytesIO((self.folder / direction).read_bytes()).read, id), []
        try:
            while True:
                found.append(frames.next()[0])
        except EOFError:
            return found

    def replies(self):
        return sum(number > 0 for number, *_ in self.messages("down"))

    def heartbeats(self):
        return sum(number == 0 for number, *_ in self.messages("down"))

    def commands(self):
        return [command for _, command, *_ in self.messages("up")]

    def cut(self, *directions):
        for direction in directions:
            (self.folder / f"{direction}.dead").touch()

    def alive(self):
        Device["REMOTE"].synchronize()
        return json.loads((self.folder / "alive").read_text())


@pytest.fixture
def relay(tmp_path):
    return Relay(tmp_path)


@pytest.fixture(scope="session")
def rigged_worker():
    return ["env", "LOOM_DEVICE=CPU", sys.executable, str(PROGRAMS / "rigged_worker.py")]


@pytest.fixture(scope="session")
def connection(tmp_path_factory, rigged_worker):
    relay = Relay(tmp_path_factory.mktemp("remote"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOM_REMOTE", shlex.join([*relay.command, *rigged_worker, str(relay.folder)]))
        link = connect().link
    yield relay
    link.close()


@pytest.fixture
def remote(connection):
    """This process's own REMOTE as the default device: the rigged worker, behind a relay."""
    with Context(DEVICE="REMOTE"):
        yield connection


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition):
        for _ in range(6000):  # only so that a fault does not hang the run
            if condition():
                return
            time.sleep(0.05)
        pytest.fail("it never happened")

    return wait


@pytest.fixture
def ssh(tmp_path, wait_until):
    """The command that reaches this installation through an sshd of the test's own."""
    sshd = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin:/usr/local/sbin")
    if not sshd or not shutil.which("ssh") or (os.getuid() == 0 and not Path("/run/sshd").exists()):
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)("OpenSSH is not set up: see .ci/install-remote")
    for key in "host", "user":
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        PermitUserRC no
        DisableForwarding yes
        ForceCommand echo "Welcome, says the shell"; eval "exec $SSH_ORIGINAL_COMMAND"
    """)
    (tmp_path / "known_hosts").write_text(f"box {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        User {getpass.getuser()}
        HostKeyAlias box
        UserKnownHostsFile {tmp_path}/known_hosts
        IdentityFile {tmp_path}/user
        IdentitiesOnly yes
        IdentityAgent none
        BatchMode yes
    """)
    log = tmp_path / "log"
    log.touch()
    with subprocess.Popen([sshd, "-D", "-f", tmp_path / "sshd_config", "-E", log]) as server:
        try:
            wait_until(lambda: "listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            kept = [name for name in ("LOOM_CACHE_DIR", "LOOM_THREADS") if name in os.environ]
            words = [f"PATH={sysconfig.get_path('scripts')}", "LOOM_DEVICE=CPU"]
            words += [f"{name}={os.environ[name]}" for name in kept]
            yield ["ssh", "-F", f"{tmp_path}/ssh_config", "box", "env", *map(shlex.quote, words)]
        finally:
            server.terminate()
