"""MiniLM in ONNX Runtime, and the file that it and loomgrad both load."""

from __future__ import annotations

import importlib
import shutil

import numpy as np

from benchmarks.end_to_end.work import Step, Work


def save_model(work: Work) -> None:
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(published, work.folder / "model.onnx")


def start() -> None:
    importlib.import_module("onnxruntime")


def onnx(work: Work) -> Step:
    session = importlib.import_module("onnxruntime").InferenceSession(work.folder / "model.onnx")
    inputs = work.onnx_inputs()
    return lambda: np.asarray(session.run(None, inputs)[0])
