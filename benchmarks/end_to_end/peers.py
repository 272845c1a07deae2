"""The rows in transformers, eager and compiled, and the files that it and loomgrad both load."""

from __future__ import annotations

import importlib
import time
from typing import Any

from benchmarks.end_to_end.work import LEARNING_RATE, PROMPT, Step, Work

# Both are used dynamically, which their annotations do not allow for.
torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

_LLAMA_FIELDS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]
_LLAMA_SIZES = {
    "small": (1000, 64, 128, 2, 4, 2),
    "CPU": (49152, 576, 1536, 30, 9, 3),
    "CUDA": (128256, 2048, 8192, 16, 32, 8),
}


def save_weights(work: Work) -> None:
    """Random weights, so that these rows need no network."""
    if work.row == "gpt2":
        sizes = {"n_layer": 1, "n_embd": 48} if work.small else {}
        config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
    elif work.row == "resnet":
        widths = [8] if work.small else [64, 128, 256, 512]
        config = transformers.ResNetConfig(
            layer_type="basic", hidden_sizes=widths, depths=[2] * len(widths), num_labels=1000
        )
    else:
        fields = zip(
            _LLAMA_FIELDS, _LLAMA_SIZES["small" if work.small else work.device], strict=True
        )
        config = transformers.LlamaConfig(
            tie_word_embeddings=True, eos_token_id=None, **dict(fields)
        )
    torch.manual_seed(0)
    with torch.device(work.device.lower()):
        model = _model_class(work).from_config(config, dtype=getattr(torch, work.dtype))
    model.save_pretrained(work.folder)


def _model_class(work: Work) -> Any:
    if work.row == "resnet":
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForCausalLM


def _load(work: Work) -> Any:
    return _model_class(work).from_pretrained(work.folder, dtype="auto").to(work.device.lower())


def start() -> None:
    """Loads the code that is imported on first use, whose memory is not the model's."""
    for name in ["gpt2", "llama", "resnet"]:
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def training(work: Work, library: str) -> Step:
    model, rate = _load(work).train(), LEARNING_RATE[work.row]
    inputs, targets = (torch.tensor(each, device=model.device) for each in work.batch())
    if work.row == "gpt2":
        model.config.use_cache = False
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    else:
        torch.backends.cudnn.benchmark = True
        model.to(memory_format=torch.channels_last)
        inputs = inputs.to(model.dtype, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)

    def loss_of(inputs: Any, targets: Any) -> Any:
        logits = model(inputs).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())

    forward = torch.compile(loss_of) if library == "compile" else loss_of

    def step() -> float:
        optimizer.zero_grad()
        (loss := forward(inputs, targets)).backward()
        optimizer.step()
        return float(loss.item())

    return step


def decoding(work: Work) -> Step:
    """A step gives some logits of the prompt, and the time at which each token came."""
    # On Hopper PyTorch prefers cuDNN's attention, which plans anew for each length of the keys.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, times = _load(work), []
    prompt = torch.tensor([PROMPT], device=model.device)

    class Clock:
        def put(self, tokens: object) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            pass

    logits = model(prompt).logits[0, -1, :1000].float().numpy(force=True)

    def step() -> tuple[Any, list[float]]:
        times.clear()
        model.generate(prompt, max_new_tokens=work.shape[1], do_sample=False, streamer=Clock())
        return logits, times[1:]  # the first is the prompt's

    return step


def prompting(work: Work) -> Step:
    """A step waits for the first token after a new prompt."""
    model, prompts = _load(work), work.prompts()
    logits = model(torch.tensor([PROMPT], device=model.device)).logits[0, -1, :1000]
    values = logits.float().numpy(force=True)

    @torch.inference_mode()
    def step() -> Any:
        prompt = torch.tensor([next(prompts)], device=model.device)
        model(prompt, logits_to_keep=1).logits.argmax().item()
        return values

    return step


def peak_device_bytes() -> int:
    return int(torch.cuda.max_memory_allocated())
