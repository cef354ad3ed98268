"""Models that PyTorch exports to ONNX, each made once under `.tools/models/exported`."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from command import ROOT, TOOLS

FOLDER = TOOLS / "models/exported"

# What optimum needs besides torch. Its transformers is older than that of the other exports.
OPTIMUM = [
    "certifi==2026.10.19.post1",
    "charset-normalizer==3.5.3",
    "huggingface_hub==0.36.2",
    "idna==3.22",
    "onnxruntime==1.32.0",
    "optimum==2.1.0",
    "optimum-onnx==0.1.0",
    "requests==2.34.2",
    "tokenizers==0.22.2",
    "transformers==4.57.6",
    "urllib3==2.8.1",
]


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


def run_beside_torch(packages: Sequence[str], script: str, *args: object) -> None:
    """Runs a script of this folder with PyTorch, and with `packages` in place of its own."""
    python = torch_python()
    folder = TOOLS / "packages" / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    with whole(folder) as partial:
        if partial:
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(partial)]
            subprocess.run([python, "-m", "pip", *install, *packages], check=True)
    offline = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    variables = {**os.environ, **offline, "PYTHONPATH": str(folder)}
    command = [python, Path(__file__).with_name(script), *args]
    subprocess.run(list(map(str, command)), env=variables, check=True)


@contextmanager
def whole(folder: Path) -> Iterator[Path | None]:
    """An empty folder that becomes `folder` once it is filled, or None if that exists."""
    if folder.exists():
        yield None
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch, "partial")).mkdir()
        yield partial
        partial.rename(folder)


def export_by_optimum(attention: str) -> Exported:
    """The model of `optimum_export.py`, with `sdpa` or `eager` attention."""
    folder = FOLDER / f"llama_{attention}-optimum"
    with whole(folder) as partial:
        if partial:
            run_beside_torch(OPTIMUM, "optimum_export.py", partial, attention)
    return Exported(folder)
