"""Exports models to ONNX, with sample inputs. Runs in an environment with torch.

python pytorch_export.py FOLDER NAME-EXPORTER...
"""

import sys
import tempfile
from pathlib import Path

import torch

from pytorch_architectures import ARCHITECTURES
from pytorch_models import distilgpt2, mobilenetv2, resnet18, tagger
from pytorch_onnx import write

FULL_SIZE = resnet18, mobilenetv2, tagger, distilgpt2
MODELS = {function.__name__: function for function in (*FULL_SIZE, *ARCHITECTURES)}


def main() -> None:
    parent = Path(sys.argv[1])
    parent.mkdir(parents=True, exist_ok=True)
    for target in sys.argv[2:]:
        name, exporter = target.rsplit("-", 1)
        # A folder appears only when it is whole.
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            (partial := Path(scratch) / target).mkdir()
            torch.manual_seed(0)
            write(MODELS[name](), exporter, partial)
            partial.rename(parent / target)


if __name__ == "__main__":
    main()
