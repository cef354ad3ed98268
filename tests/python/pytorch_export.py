"""Exports models to ONNX, with sample inputs. Runs in an environment with torch.

python pytorch_export.py FOLDER NAME-EXPORTER...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from pytorch_architectures import ARCHITECTURES
from pytorch_models import Example, distilgpt2, resnet18

MODELS = {function.__name__: function for function in (resnet18, distilgpt2, *ARCHITECTURES)}


def write(example: Example, exporter: str, folder: Path) -> None:
    module, samples, outputs = example
    first = samples[0]
    free = {
        key: [axis for axis in range(x.dim()) if len({s[key].shape[axis] for s in samples}) > 1]
        for key, x in first.items()
    }
    module.eval()
    if exporter != "torchscript":
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values()]
        options: dict[str, object] = {"dynamo": True, "dynamic_shapes": (tuple(shapes),)}
        options["opset_version"] = 23 if exporter == "dynamo23" else None
    else:
        options = {"dynamo": False, "dynamic_axes": free, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            module,
            tuple(first.values()),
            folder / "model.onnx",
            input_names=list(first),
            output_names=list(outputs),
            **options,
        )
    for index, sample in enumerate(samples):
        np.savez(folder / f"inputs-{index}.npz", **{key: x.numpy() for key, x in sample.items()})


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
