"""Has each installed package do its main job, through the commands and names that users have."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = "CPU NULL PYTHON WEBGPU CL REMOTE".split()
SIMULATED = "CUDA AMD METAL DSP".split()
ENVIRONMENT = os.environ | {"LOOM_DEVICE": "CPU", "LOOM_REMOTE": "env LOOM_DEVICE=CPU"}

TORCH = """
import torch
layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
print(torch.compile(layer, backend="loomgrad")(x).allclose(layer(x), atol=1e-6))
"""
ONNX = """
import onnx, numpy
from loomgrad.nn.onnx import OnnxRunner
text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
onnx.save(onnx.parser.parse_model(text), "relu.onnx")
print(OnnxRunner("relu.onnx")({"x": numpy.float32([-1, 2])})["y"].tolist())
"""
DISTRIBUTED = """
import loomgrad_distributed as dist
from loomgrad import Tensor
dist.init()
print(dist.all_reduce(Tensor([21])).tolist())
"""


def expect(wanted: str, job: str, *command: str, **variables: str) -> None:
    done = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
    if done.returncode or wanted not in done.stdout:
        sys.exit(f"{job} did not print {wanted!r}:\n{done.stdout}{done.stderr}")
    print(f"  {job}", flush=True)


@contextmanager
def serving(*command: str, route: str) -> Iterator[str]:
    """The address of a server, once `route` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([*command, "--port", str(port)], env=ENVIRONMENT)
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{route}"):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def main() -> None:
    for device in DEVICES + SIMULATED:
        options = ["--device", device, *["--simulate"] * (device in SIMULATED)]
        cases = "-k", "counters/training_step", "-k", "fused/matmul/nt-37x53x29/float16"
        expect("PASSED", device, "loomgrad", "conformance", *options, *cases)
    expect("True", "torch", "python", "-c", TORCH)
    expect("[0.0, 2.0]", "onnx", "python", "-c", ONNX)
    expect("[42]", "distributed", "mpiexec", "-n", "2", "python", "-c", DISTRIBUTED)
    question = "What is the capital of France?"
    greedy = "--model", MODEL, "--temperature", "0", "--max-tokens", "12"
    opening = "The capital of France is"  # `generate` continues text, and a question is complete
    expect("Paris", "models", "loomgrad", "generate", *greedy, "--prompt", opening, VIZ="1")
    expect("", "viz", "loomgrad", "viz", "--perfetto", "timeline.json")
    with serving("loomgrad", "serve", "--model", MODEL, route="/health") as address:
        asked = {"model": MODEL, "messages": [{"role": "user", "content": question}]}
        body = json.dumps(asked | {"temperature": 0, "max_tokens": 12}).encode()
        route, headers = f"{address}/v1/chat/completions", {"Content-Type": "application/json"}
        answer = urllib.request.urlopen(urllib.request.Request(route, body, headers)).read()
        if b"Paris" not in answer:
            sys.exit(f"the server answered {answer!r}")
        print("  serve")


if __name__ == "__main__":
    main()
