"""Runs a model many times in one process on the CUDA doubles, which prove nothing about hardware.

The command gives every run the same inputs, and so would not notice a replay that did nothing.
"""

import pickle
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import staging
from command import Arrays, Plugbay
from cuda_double import complaints, take_report
from decoders import PAST, PRESENT


@dataclass(frozen=True)
class Runs:
    outputs: list[dict[str, Any]]
    counts: Counter[str]
    log: str


def run_each(
    on_doubles: Plugbay,
    model: onnx.ModelProto | Path,
    inputs: Sequence[Arrays],
    options: Mapping[str, str] | None = None,
    device: str = "cuda:0",
) -> Runs:
    """Runs it strictly on each of `inputs`. A cache that they lack is the last run's."""
    source = model if isinstance(model, Path) else model.SerializeToString()
    file = on_doubles.folder / "runs.pickle"
    file.write_bytes(pickle.dumps((source, inputs, options or {}, device)))
    python = replace(on_doubles, executable=Path(sys.executable))
    done = python.using(PYTHONPATH=str(staging.FOLDER))(__file__, file, timeout=3600)
    counts = take_report(on_doubles.folder / "cuda-report")
    assert not complaints(counts), done.stderr
    return Runs(pickle.loads(file.read_bytes()), counts, done.stderr)


def main(file: Path) -> None:
    import plugbay

    source, inputs, options, device = pickle.loads(file.read_bytes())
    model = plugbay.load(source, device, strict=True, runtime=plugbay.Runtime(options=options))
    names, results = [output.name for output in model.outputs], []
    cache: dict[str, Any] = {}
    for given in inputs:
        outputs = model(**(cache | given))
        named = dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))
        cache = {it.replace(PRESENT, PAST): named.pop(it) for it in names if it.startswith(PRESENT)}
        results.append({name: np.array(tensor.numpy()) for name, tensor in named.items()})
    file.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
