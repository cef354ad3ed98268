"""Writes a PyTorch model as ONNX, with its sample inputs. Runs in an environment with torch."""

from pathlib import Path

import numpy as np
import torch

from pytorch_models import Example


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
