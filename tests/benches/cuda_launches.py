"""Counts the launches and the driver's calls of a run on the CUDA doubles, in float16.

The doubles only count here, and compute nothing. A figure is the difference between two processes,
of which one does more runs. A launch is a kernel, a product or a convolution, in a graph or not.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import cuda_double
import staging
from command import ROOT
from decoders import PAST, WIDTH, request
from downloaded import downloaded
from exported import FOLDER, torch_python, whole

WARM, MORE = 6, 10


def exported(name: str) -> Path:
    """A model of the GPU bundle."""
    with whole(FOLDER / name) as partial:
        if partial:
            code = "import sys, pathlib, random_models as m; "
            code += "m.write_somehow(m.make(sys.argv[1], False), pathlib.Path(sys.argv[2]))"
            variables = os.environ | {"PYTHONPATH": f"{ROOT}/tests/gpu:{ROOT}/tests/python"}
            subprocess.run([torch_python(), "-c", code, name, partial], env=variables, check=True)
    return FOLDER / name / "model.onnx"


def work(kind: str, path: str, size: int, runs: int) -> None:
    """The body of a counted process. The inputs of the encoder and the CNN stay on the device."""
    import plugbay

    model = plugbay.load(path, "cuda:0", strict=True)
    if kind == "decoder":
        past: Any = np.zeros((1, 3, size, WIDTH), np.float16)
        cache = {it.name: past for it in model.inputs if it.name.startswith(PAST)}
        for length in range(size, size + runs):
            cache = dict(zip(cache, model(**request([1], length, True), **cache)[1:], strict=True))
        return
    tokens, pixels = np.ones((size, 128), "i8"), np.ones((size, 3, 224, 224), "f4")
    ones = [tokens, tokens] if kind == "encoder" else [pixels]
    inputs = [plugbay.tensor(x, device="cuda:0") for x in ones]
    for _ in range(runs):
        model(*inputs)


def one_run(kind: str, model: Path, size: int) -> Counter[str]:
    """What the doubles count in `MORE` runs of a warm model."""
    totals = []
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        variables = os.environ | cuda_double.build().variables()
        variables |= {"CUDA_DOUBLE_IDLE": "1", "CUDA_DOUBLE_PROCESSORS": "132"}
        variables |= {"CUDA_DOUBLE_REPORT": str(report)}
        variables["PYTHONPATH"] = f"{staging.stage()}:{ROOT}/tests/python"
        for runs in (WARM, WARM + MORE):
            command = [sys.executable, __file__, kind, str(model), str(size), str(runs)]
            subprocess.run(command, env=variables, check=True)
            totals.append(cuda_double.take_report(report))
    return totals[1] - totals[0]


def main() -> None:
    bert, resnet = exported("bert-f16"), exported("resnet50-f16")
    smollm2 = downloaded("smollm2-float16").model
    print("| Run | Launches | Graphs | Calls of the driver, less copies in and out |")
    print("|---|---|---|---|")
    for title, kind, model, size, copies in [
        ("BERT-base, 1x128", "encoder", bert, 1, 3),
        ("BERT-base, 32x128", "encoder", bert, 32, 3),
        ("ResNet-50, 1 image", "cnn", resnet, 1, 2),
        ("ResNet-50, 64 images", "cnn", resnet, 64, 2),
        ("SmolLM2, a token after 512", "decoder", smollm2, 512, 0),
        ("SmolLM2, a token after 2,048", "decoder", smollm2, 2048, 0),
    ]:
        counts = one_run(kind, model, size)
        launches, graphs = counts["launches"] / MORE, counts["cuGraphLaunch"] / MORE
        calls = f"{counts['calls of the driver'] / MORE - copies:g}" if graphs and copies else ""
        print(f"| {title} | {launches:g} | {graphs:g} | {calls} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
