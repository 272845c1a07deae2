"""`relay.py FOLDER DELAY COMMAND...` stands between a client and its command, as a network does.

It delays each direction by half of DELAY seconds, and copies it to the file `up` or `down`. Once
there is a file `up.dead` or `down.dead`, that direction takes nothing more and stays open.
"""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import Queue


def take(source, record, delay, queue):
    with record.open("wb", buffering=0) as file:
        while data := os.read(source, 1 << 16):
            if record.with_suffix(".dead").exists():
                return
            file.write(data)
            queue.put((time.monotonic() + delay, data))
    queue.put(None)


def give(queue, sink):
    with sink:
        for due, data in iter(queue.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.write(data)
            sink.flush()


if __name__ == "__main__":
    folder, delay = Path(sys.argv[1]), float(sys.argv[2]) / 2
    child = subprocess.Popen(sys.argv[3:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ends = {"up": (0, child.stdin), "down": (child.stdout.fileno(), open(1, "wb"))}  # noqa: SIM115
    for name, (source, sink) in ends.items():
        queue = Queue()
        taken = source, folder / name, delay, queue
        threading.Thread(target=take, args=taken, daemon=True).start()
        threading.Thread(target=give, args=(queue, sink), daemon=True).start()
    os._exit(child.wait())
