"""Published models, downloaded from the Hugging Face hub, against transformers."""

import io
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from loomgrad import Tensor
from loomgrad_models.bert import MaskedBert
from loomgrad_models.pretrained import renamed
from loomgrad_models.speech import log_mel_spectrogram
from loomgrad_models.vision import TimmResNet


def test_gpt2(command, greedy):
    name, prompt = "openai-community/gpt2", "The best way to learn how a compiler works is"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = tokenizer.decode(greedy(reference, tokenizer.encode(prompt), 40))
    status, out, _ = command(
        "generate", "--model", name, "--prompt", prompt, "--max-tokens", 40, "--temperature", 0
    )
    assert (status, out) == (0, expected)


def test_smollm2_chat(command, greedy, monkeypatch):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(greedy(reference, prompt, 30))
    monkeypatch.setattr(sys, "stdin", io.StringIO(question))
    status, out, _ = command("chat", "--model", name, "--max-tokens", 30, "--temperature", 0)
    assert (status, out) == (0, expected + "\n")


def test_bert(close, example):
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is [MASK].", "Hello."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    expected = transformers.BertForMaskedLM.from_pretrained(name)(**batch).logits
    tokens, mask = (Tensor(batch[key].int().numpy()) for key in ("input_ids", "attention_mask"))
    close(MaskedBert.from_pretrained(name)(tokens, mask), expected)
    assert example("fill_mask", texts[0]).startswith(f"paris {expected[0, 6].softmax(0).max():.1%}")


def test_resnet18(close):
    name = "timm/resnet18.a1_in1k"
    config = transformers.ResNetConfig(
        layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, num_labels=1000
    )
    reference = transformers.ResNetForImageClassification(config).eval()
    to_transformers = {
        r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
        r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
        r"(conv|bn)(\d)": lambda match: f"layer.{int(match[2]) - 1}.{match[1]}",
        r"downsample\.0": "shortcut.conv",
        r"downsample\.1": "shortcut.bn",
        r"\bconv\b": "convolution",
        r"\bbn\b": "normalization",
        r"^fc": "classifier.1",
    }
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    reference.load_state_dict({renamed(key, to_transformers): stored[key] for key in stored})
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    close(TimmResNet.from_pretrained(name)(Tensor(images.numpy())), reference(images).logits)


def test_whisper_tiny(close, example):
    name = "openai/whisper-tiny"
    path = Path(__file__).with_name("speech.wav")  # synthesised by eSpeak NG
    samples, _ = soundfile.read(path, dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(name)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    padded = Tensor(np.pad(samples, (0, 480000 - len(samples)))[None])
    close(log_mel_spectrogram(padded), features)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = processor.decode(reference.generate(features)[0], skip_special_tokens=True)
    text = example("transcribe", path, "--model", name)
    assert text.strip() == expected.strip() == "Hello, how are you today?"
