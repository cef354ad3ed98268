"""Rewrites a model with ONNX Runtime's own tools. Runs with torch, which some of them import.

python ort_tools.py KIND SOURCE TARGET SAMPLES...
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import version_converter

from ort import onnxruntime

quantization = importlib.import_module("onnxruntime.quantization")
nbits = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
onnx_model = importlib.import_module("onnxruntime.transformers.onnx_model")
Format, Type = quantization.QuantFormat, quantization.QuantType


class Calibration:
    """The samples, as the quantiser asks for them."""

    def __init__(self, samples: Sequence[str]) -> None:
        self.samples = (dict(np.load(sample)) for sample in samples)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.samples, None)


def at_least(opset: int, source: Path) -> onnx.ModelProto:
    """The quantisers write ops of a newer opset without upgrading the rest."""
    model = onnx.load(source)
    own = next(it.version for it in model.opset_import if not it.domain)
    return version_converter.convert_version(model, opset) if own < opset else model


def static(source: Path, target: Path, samples: Sequence[str], **options: Any) -> None:
    model = at_least(13, source)
    # A mask's lowest float would become a tensor's range, so a transformer's products are all.
    if not any(node.op_type == "Conv" for node in model.graph.node):
        options["op_types_to_quantize"] = ["MatMul", "Gemm"]
    quantization.quantize_static(model, target, Calibration(samples), **options)


def dynamic(source: Path, target: Path, _: Sequence[str]) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]
    quantization.quantize_dynamic(model, target)


def four_bits(source: Path, target: Path, _: Sequence[str], opset: int = 0, **options: Any) -> None:
    quantizer = nbits.MatMulNBitsQuantizer(at_least(opset, source), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def float16(source: Path, target: Path, _: Sequence[str]) -> None:
    model = onnx_model.OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=False)
    model.save_model_to_file(str(target))


def optimized(source: Path, target: Path, _: Sequence[str]) -> None:
    family = "gpt2" if "gpt2" in str(source) else "vit" if "vit" in source.parent.name else "bert"
    optimizer.optimize_model(str(source), family, opt_level=0).save_model_to_file(str(target))


def extended(source: Path, target: Path, _: Sequence[str]) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


KINDS: dict[str, Callable[[Path, Path, Sequence[str]], None]] = {
    "float16": float16,
    "dynamic": dynamic,
    "qdq": partial(static, quant_format=Format.QDQ, activation_type=Type.QUInt8, per_channel=True),
    "qoperator": partial(static, quant_format=Format.QOperator, activation_type=Type.QUInt8),
    "q4": partial(four_bits, is_symmetric=True),
    "int4qdq": partial(four_bits, opset=21, is_symmetric=False, quant_format=Format.QDQ),
    "optimized": optimized,
    "extended": extended,
}

if __name__ == "__main__":
    KINDS[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
