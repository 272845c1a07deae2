"""A script that prints the kernels of each model as JSON. They are neither compiled nor run.

It is run against other commits too, so it keeps to the public interface.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from loomgrad import Device, GlobalCounters, Tensor, Variable, nn
from loomgrad.backend import Compiler, Runtime, Signature
from loomgrad.extend import Built, clear_caches, collect_events, simulate


def _given(*shape: int, dtype: str = "float32") -> Tensor:
    return Tensor.empty(*shape, dtype=dtype).realize()


def _training(layers: Any, loss: Callable[[], Tensor]) -> Callable[[], object]:
    optimizer = nn.optim.AdamW(nn.state.get_parameters(layers))
    Tensor.realize(*nn.state.get_parameters(optimizer))

    def step() -> None:
        with Tensor.train():
            loss().backward()
            optimizer.step()

    return step


def convnet() -> Callable[[], object]:
    """A training step with batch norm, a strided convolution and pooling."""
    layers: list[Any] = [
        nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm(32), Tensor.relu,
        nn.Conv2d(32, 64, 3, stride=2, padding=1), Tensor.relu, Tensor.max_pool2d,
        lambda x: x.flatten(1), nn.Linear(64 * 8 * 8, 10),
    ]  # fmt: skip
    images, labels = _given(32, 3, 32, 32), _given(32, dtype="int32")
    return _training(layers, lambda: images.sequential(layers).cross_entropy(labels))


def transformer() -> Callable[[], object]:
    """A training step of one block of GPT-2's size."""
    layers = embed, norm, mix, grow, shrink = (
        nn.Embedding(1024, 768),
        nn.LayerNorm(768),
        nn.Linear(768, 3 * 768),
        nn.Linear(768, 3072),
        nn.Linear(3072, 768),
    )
    tokens, labels = _given(4, 256, dtype="int32"), _given(4, 256, dtype="int32")

    def loss() -> Tensor:
        x = embed(tokens)
        q, k, v = mix(norm(x)).reshape(4, 256, 3, 12, 64).permute(2, 0, 3, 1, 4).chunk(3)
        heads = q[0].scaled_dot_product_attention(k[0], v[0], is_causal=True)
        x = x + heads.transpose(1, 2).flatten(2)
        x = x + shrink(grow(x).gelu())
        return (x @ embed.weight.T).sparse_categorical_crossentropy(labels)

    return _training(layers, loss)


def decoder() -> Callable[[], object]:
    """One token in bfloat16, against a cache of symbolic length."""
    x, weight = _given(1, 1024, dtype="bfloat16"), _given(3 * 1024, 1024, dtype="bfloat16")
    cache = _given(2, 16, 512, 64, dtype="bfloat16")
    position = Variable("position", 0, 511).bind(100)

    def step() -> None:
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        heads = (normed @ weight.T).reshape(3, 16, 1, 64)
        cache[:, :, position : position + 1] = heads[1:]
        keys, values = cache[0, :, : position + 1], cache[1, :, : position + 1]
        heads[0].scaled_dot_product_attention(keys, values).flatten().silu().argmax().realize()

    return step


def arrays() -> Callable[[], object]:
    """What networks use less: scans, sorting, transposes and random numbers."""
    x = _given(500, 1000)
    return lambda: Tensor.realize(
        x.cumsum(1), x[0, :16].sort()[0], x.T.contiguous(), x.var(0), Tensor.randn(1000)
    )


MODELS = {model.__name__: model for model in (convnet, transformer, decoder, arrays)}


class _Idle(Compiler, Runtime):
    toolchain = "none"

    def compile(self, text: str) -> bytes:
        return b""

    def load(self, binary: bytes, signature: Signature) -> None:
        pass

    def launch(self, function: None, buffers: Sequence[Any], scalars: Sequence[Any]) -> None:
        pass


def _kernels_of(model: Callable[[], Callable[[], object]]) -> dict[str, object]:
    step = model()
    clear_caches()
    GlobalCounters.reset()
    with collect_events() as events:
        step()
    functions = [
        (head.name, f"{event.template}: {head.groups} groups of {head.threads}\n{source.text}")
        for event in events
        if isinstance(event, Built)
        for source in event.sources
        for head in [source.signature]
    ]
    return {"launches": GlobalCounters.kernel_count, "functions": functions}


def main(is_simulated: str, *names: str) -> None:
    if is_simulated:
        simulate(Device.DEFAULT.partition(":")[0])
    Device.default.compiler = Device.default.runtime = _Idle()
    json.dump({name: _kernels_of(MODELS[name]) for name in names}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
