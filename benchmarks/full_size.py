"""Schedules and renders one step of full-size models on the NULL device, which needs no weights.

Run `python -m benchmarks.full_size`. Each model gets a process of its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable

from benchmarks.running import peak_resident_bytes
from loomgrad import Context, GlobalCounters, Tensor, nn
from loomgrad_models.bert import BertConfig, MaskedBert
from loomgrad_models.diffusion import SDXL_UNET, UNet
from loomgrad_models.language import Llama, LlamaConfig
from loomgrad_models.language.rotary import RopeConfig


def _stored(*shape: int, dtype: str = "bfloat16") -> Tensor:
    return Tensor.empty(*shape, dtype=dtype).realize()


def _give_weights(model: object) -> list[Tensor]:
    weights = nn.state.get_parameters(model)
    for weight in weights:
        weight.replace(_stored(*weight.shape))
    return weights


def training_step(model: Callable[[Tensor], Tensor], batch: int, length: int) -> Callable[[], None]:
    """Gives the model weights and an optimizer. The function takes one step."""
    optimizer = nn.optim.AdamW(_give_weights(model))
    Tensor.realize(*nn.state.get_parameters(optimizer))
    tokens, targets = (_stored(batch, length, dtype="int32") for _ in range(2))
    GlobalCounters.reset()

    @Tensor.train()
    def step() -> None:
        model(tokens).sparse_categorical_crossentropy(targets).backward()
        optimizer.step()

    return step


def sdxl() -> None:
    """SDXL's UNet, 1024×1024, both halves of guidance"""
    _give_weights(unet := UNet(SDXL_UNET))
    inputs = _stored(2, 4, 128, 128), _stored(1), _stored(2, 77, 2048), _stored(2, 2816)
    GlobalCounters.reset()
    unet(*inputs).realize()


def bert() -> None:
    """BERT-large, AdamW on 8×512 tokens"""
    config = BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    training_step(MaskedBert(config), 8, 512)()


def llama() -> None:
    """Llama 3.2 1B, AdamW on 1×2048 tokens"""
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        rope_parameters=RopeConfig(rope_type="llama3", rope_theta=500000, factor=32),
    )
    training_step(Llama(config), 1, 2048)()


STEPS = {step.__name__: step for step in (sdxl, bert, llama)}


def _report(name: str) -> None:
    start = time.process_time()
    with Context(DEVICE="NULL"):
        STEPS[name]()
    seconds, counters = time.process_time() - start, GlobalCounters
    print(
        f"| {STEPS[name].__doc__} | {counters.kernel_count:,} | {counters.global_ops / 1e12:.1f}"
        f" | {counters.mem_peak / 1e9:.1f} | {seconds:.0f} | {peak_resident_bytes() / 1e9:.2f} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=STEPS, default=[*STEPS])
    names = parser.parse_args().models
    print("| Step, in bfloat16 | Kernels | TFLOP | Peak device GB | CPU seconds | Peak host GB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    failed = False
    for name in names:
        process = multiprocessing.get_context("spawn").Process(target=_report, args=[name])
        process.start()
        process.join()
        failed |= process.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
