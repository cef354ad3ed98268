"""Fills the GPU bundle's folder from a finished build: programs, scripts and small cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import large_tensors
import onnx_models as models
import small_models
import staging
from bandwidth_ops import OPS
from command import ROOT, built

LIMIT = 60 << 20
PROGRAMS = ["plugbay", "plugbay-measure", "libplugbay_plugin_cuda.so"]
SCRIPTS = [
    *(f"gpu/{name}.py" for name in ("steps", "checks", "benchmarks", "bandwidth_ops", "job")),
    *(
        "gpu/cliffs.py",
        "gpu/layers.py",
        "gpu/model_speed.py",
        "gpu/onnx_nodes.py",
        "gpu/random_models.py",
        "gpu/sharing.py",
        "python/node_cases.py",
        "python/pytorch_models.py",
        "python/pytorch_onnx.py",
    ),
]


def save_case(case: small_models.Case, folder: Path) -> None:
    """Writes the files that `checks.compare` reads."""
    folder.mkdir(parents=True)
    models.save(case.model, folder / "model.onnx")
    np.savez_compressed(folder / "inputs-0.npz", allow_pickle=False, **case.inputs)
    np.savez_compressed(folder / "expected-0.npz", y=case.expected, tolerance=case.tolerance)


def scatter_case() -> small_models.Case:
    """The kernels that the small models lack: a sort, a scan in parts, and ragged rows."""
    g = small_models.Graph(np.float32, np.float32)
    indices = g.input("indices", g.random.integers(0, 300, (2500, 1)))
    data, updates = g.weight(300, 37), g.weight(2500, 37)
    sums = g("ScatterND", data, indices, updates, reduction="add")
    row = g("Reshape", g("Softmax", sums), g.exactly([-1]))
    model = g.model(g("CumSum", g("Sub", row, g.floats(1 / 37)), g.exactly(0)))
    # NumPy gives the answer, because ONNX Runtime loses some of many updates that meet.
    exact = g.weights[data].astype("f8")
    np.add.at(exact, g.inputs[indices][:, 0], g.weights[updates])
    expected = np.cumsum(large_tensors.softmax(exact) - float(np.float32(1 / 37)))
    return small_models.Case(model, g.inputs, expected.astype("f4"), 1e-4)


def save_bandwidth_models(folder: Path) -> None:
    folder.mkdir()
    for dtype in ("f32", "f16"):
        for name, op in OPS.items():
            g = small_models.Graph(small_models.DTYPES[dtype], small_models.DTYPES[dtype])
            operands = {x: g("Reshape", x, g.exactly([-1, op.columns])) for x in "ab"}
            operands["row"] = g.weight(op.columns)
            y = g(op.onnx, *(operands[x] for x in op.operands))
            inputs = dict.fromkeys("ab", (g.dtype, ["n"]))
            model = models.model(g.nodes, inputs, [y], g.weights, opset=22)
            models.save(model, folder / f"{name}-{dtype}.onnx")


def build_marking(library: Path) -> None:
    """Links it to a name beside it, which `checks.marking` gives to the real cuBLASLt."""
    real = library.with_name("libcublasLt-real.so")
    gcc = ["gcc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*gcc, "-xc", os.devnull, f"-Wl,-soname,{real.name}", "-o", real], check=True)
    source, link = ROOT / "tests/gpu/marking.c", "-Wl,--no-as-needed,-rpath,$ORIGIN"
    subprocess.run([*gcc, source, link, real, "-o", library], check=True)
    real.unlink()


def pack(folder: Path) -> None:
    if (folder / "steps.py").exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} holds something that is not a bundle; name a new or empty folder")
    (folder / "bin").mkdir(parents=True)
    for name in PROGRAMS:
        subprocess.run(["strip", built(name), "-o", folder / "bin" / name], check=True)
    build_marking(folder / "bin/libmarking.so")
    shutil.copytree(
        staging.SOURCE, folder / "plugbay", ignore=shutil.ignore_patterns("__pycache__")
    )
    extension = folder / "plugbay/_native.abi3.so"
    subprocess.run(["strip", built("libplugbay_python.so"), "-o", extension], check=True)
    shutil.copy(folder / "bin/libplugbay_plugin_cuda.so", folder / "plugbay")
    for script in SCRIPTS:
        shutil.copy(ROOT / "tests" / script, folder)
    (folder / "run").write_text('#!/bin/sh\nexec python3 "$(dirname "$0")/steps.py" "$@"\n')
    (folder / "run").chmod(0o755)

    for kind in small_models.KINDS:
        for dtype in small_models.DTYPES:
            save_case(small_models.case(kind, dtype), folder / f"small/{kind}-{dtype}")
    save_case(scatter_case(), folder / "small/scatter-f32")
    for op in large_tensors.OPS:
        save_case(large_tensors.case(op, 1 << 32), folder / f"large/{op}")
        save_case(large_tensors.case(op, 1 << 16), folder / f"large-rehearsal/{op}")
    save_bandwidth_models(folder / "bandwidth")

    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder}: {size / 2**20:.1f} MiB")
    if size >= LIMIT:
        sys.exit(f"the bundle must stay under {LIMIT >> 20} MiB")


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
