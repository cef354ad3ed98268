"""Models that PyTorch exports to ONNX, each made once under `.tools/models/exported`."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from command import ROOT, TOOLS

FOLDER = TOOLS / "models/exported"


@dataclass(frozen=True)
class Exported:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def samples(self) -> list[dict[str, NDArray[Any]]]:
        """Sets of inputs. They differ in every size that the export left free."""
        return [dict(np.load(path)) for path in sorted(self.folder.glob("inputs-*.npz"))]


def torch_python() -> Path:
    """The interpreter of the environment that has PyTorch, which is installed if need be."""
    venv = subprocess.run([ROOT / "tests/venv", "torch"], stdout=subprocess.PIPE, check=True)
    return Path(venv.stdout.decode().strip()) / "bin/python"


def export(name: str, exporter: str = "dynamo") -> Exported:
    """A model of `pytorch_export.py`, as `dynamo`, `dynamo23` (for opset 23) or `torchscript`."""
    folder = FOLDER / f"{name}-{exporter}"
    if not folder.exists():
        script = Path(__file__).with_name("pytorch_export.py")
        subprocess.run([torch_python(), script, FOLDER, folder.name], check=True)
    return Exported(folder)
