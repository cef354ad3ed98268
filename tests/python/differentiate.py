"""Drives `tests/harness/differentiate.rs`, through which these suites reach tapes and traces."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

from command import HANG, Arrays, built


def prepare(folder: Path, model: onnx.ModelProto | None, inputs: Arrays) -> Path:
    folder.mkdir(exist_ok=True)
    if model:
        onnx.save(model, folder / "model.onnx")
    dense = {name: np.array(array, order="C") for name, array in inputs.items()}
    save_file(dense, folder / "inputs.safetensors")
    return folder


def run(mode: str, *folders: Path) -> list[str]:
    """Each folder's outcome: `done`, a number, or `refused: ` and the error."""
    subprocess.run([built("differentiate"), mode, *folders], check=True, timeout=HANG)
    return [(folder / "outcome").read_text() for folder in folders]
