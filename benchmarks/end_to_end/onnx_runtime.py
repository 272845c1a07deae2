"""MiniLM in ONNX Runtime, and the files that it and loomgrad both load, made by its own tools."""

from __future__ import annotations

import importlib
import shutil

import numpy as np

from benchmarks.end_to_end.work import Step, Work


def save_model(work: Work) -> None:
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path = str(work.folder / "model.onnx")
    if work.row == "minilm":
        shutil.copyfile(published, path)
        return
    optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
    optimizer.optimize_model(published, "bert", opt_level=0).save_model_to_file(path)
    if work.row == "minilm_int8":
        # Without VNNI, ONNX Runtime's sums saturate unless the weights have 7 bits.
        importlib.import_module("onnxruntime.quantization").quantize_dynamic(
            path, path, per_channel=True, reduce_range=True, extra_options={"DefaultTensorType": 1}
        )
    elif work.row == "minilm_4bit":
        module = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
        quantizer = module.MatMulNBitsQuantizer(path, block_size=32, is_symmetric=True)
        quantizer.process()
        quantizer.model.save_model_to_file(path)


def start() -> None:
    importlib.import_module("onnxruntime")


def onnx(work: Work) -> Step:
    session = importlib.import_module("onnxruntime").InferenceSession(work.folder / "model.onnx")
    inputs = work.onnx_inputs()
    return lambda: np.asarray(session.run(None, inputs)[0])
