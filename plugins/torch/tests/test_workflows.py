"""Whole programs: `generate` with published weights, the `Trainer`, and the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.testing import assert_close

import loomgrad_torch  # noqa: F401
from loomgrad import Device
from loomgrad.extend import DeviceError, Scheduled, collect_events

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[3] / "examples" / "pytorch_train.py"
doors = pytest.mark.parametrize("door", ["compile", "device"])


def loaded(name, door=None):
    """The library behind `use_kernels` refuses any device that it does not know."""
    device = "loom" if door == "device" else "cpu"
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map=device, use_kernels=False
    )


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    config.initializer_range, folder = 0.3, tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Schedules:
    """A streamer that notes how many graphs had been compiled by each token."""

    def __init__(self, events):
        self.events, self.counts = events, []

    def put(self, _):
        self.counts.append(sum(isinstance(each, Scheduled) for each in self.events))

    def end(self):
        pass


def check_generation(name, door, batch, cache):
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "cache_implementation": cache}
    expected = loaded(name).generate(**batch, **options, do_sample=False)
    model = loaded(name, door)
    if door == "compile":
        model.compile(backend="loomgrad")
    batch = {key: each.to(model.device) for key, each in batch.items()}
    with collect_events() as events:
        streamer = Schedules(events)
        found = model.generate(**batch, **options, do_sample=False, streamer=streamer)
    assert found.tolist() == expected.tolist()
    assert streamer.counts[-3] == streamer.counts[-11] > 0  # the last steps leave other results
    return model, batch


@pytest.mark.extended
@pytest.mark.parametrize(("door", "cache"), [("compile", "static"), ("device", "dynamic")])
def test_smollm2_generates_eagers_tokens(door, cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    prompts = ["The capital of France is", "Once upon a time, in a small village,"]
    check_generation(NAME, door, tokenizer(prompts, padding=True, return_tensors="pt"), cache)


@doors
@pytest.mark.extended
def test_generation_and_sampling(door, small):
    tokens = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]])
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    model, batch = check_generation(small, door, batch, "dynamic")
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(model.generate(**batch, do_sample=True, top_p=0.9, max_new_tokens=4).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_saving_a_model_on_the_device(small, tmp_path):
    model = loaded(small, "device")
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.device.type == "loom"
    model.save_pretrained(tmp_path)
    assert_close(loaded(tmp_path).state_dict(), loaded(small).state_dict(), rtol=0, atol=0)


def trained(name, folder, door=None):
    """The device and the losses of a few steps of LoRA."""
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(loaded(name), lora)
    if door == "compile":  # accelerate takes only PyTorch's own names for `torch_compile_backend`
        model.compile(backend="loomgrad")
    tokens, kept = torch.randint(3, 64, (4, 12)), torch.arange(12) < torch.arange(8, 12)[:, None]
    columns = zip(tokens, kept.long(), tokens.where(kept, -100), strict=True)
    rows = [{"input_ids": x, "attention_mask": mask, "labels": y} for x, mask, y in columns]
    options = {"use_cpu": door != "device"}  # or accelerate takes the accelerator that it finds
    options |= {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    try:
        arguments = transformers.TrainingArguments(folder, logging_steps=1, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    logs = [(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x]
    return model.device.type, logs


@doors
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_the_trainer_with_lora(door, is_real, small, tmp_path, monkeypatch):
    name = NAME if is_real else small
    monkeypatch.setattr(os, "environ", os.environ.copy())  # which TrainingArguments writes to
    _, expected = trained(name, tmp_path)
    if door == "device":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "loom"
    with collect_events() as events:
        device, found = trained(name, tmp_path, door)
    assert device == ("loom" if door == "device" else "cpu") and len(found) == 4
    assert any(isinstance(each, Scheduled) for each in events)
    assert_close(found, expected, rtol=1e-3, atol=0)


def figures_of_example(device, backend="CPU", setup="pass"):
    program = f"{setup}; import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    command = sys.executable, "-c", program, "--device", device
    done = subprocess.run(
        command, env=os.environ | {"LOOM_DEVICE": backend}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [*map(float, re.findall(r"\d\.\d+", done.stdout))]


@pytest.fixture(scope="module")
def eager_figures():
    return figures_of_example("cpu")


NO_INT64 = "from loomgrad_webgpu import driver; driver._FEATURES.remove('shader-int64')"


@pytest.mark.parametrize(
    ("backend", "setup"),
    [
        pytest.param("CPU", "pass", marks=pytest.mark.extended),
        ("WEBGPU", "pass"),
        pytest.param("WEBGPU", NO_INT64, marks=pytest.mark.extended, id="WEBGPU-no-int64"),
    ],
)
def test_the_example_trains_as_in_pytorch(backend, setup, eager_figures):
    try:
        Device[backend]
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))
    found = figures_of_example("loom", backend, setup)
    assert found == pytest.approx(eager_figures, abs=0.01) and found[-1] > 0.9
