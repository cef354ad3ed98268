"""examples/dask-inference, on two worker processes, with everything in a bucket."""

import io

import numpy as np

from command import ROOT
from onnx_models import reference

DIGITS = ROOT / "examples/digits"


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def test_every_shard_is_run_and_a_second_run_does_only_what_failed(python, gs):
    shards = {f"{n}.npz": it for n, it in enumerate(np.split(np.load(DIGITS / "images.npy"), 5))}
    gs.put("model.onnx", (DIGITS / "model.onnx").read_bytes())
    for name, images in shards.items():
        gs.put(f"in/{name}", npz(images=images))
    gs.put("in/3.npz", npz(pictures=shards["3.npz"]))
    script = ROOT / "examples/dask-inference/infer.py"
    python, args = python.using(gs.variables()), (gs / "model.onnx", gs / "in", gs / "out")

    first = python.attempt(script, *args)
    assert (first.returncode, first.stdout.splitlines()[-1:]) == (
        1,
        ["4 run, 1 failed, 0 done before"],
    ), first.stderr
    assert "3.npz: " in first.stderr and "pictures" in first.stderr
    assert "out/3.npz" not in gs.contents()

    gs.put("in/3.npz", npz(images=shards["3.npz"]))
    assert python(script, *args).stdout == "3.npz: 2 rows\n1 run, 0 failed, 4 done before\n"
    for name, images in shards.items():
        outputs = np.load(io.BytesIO(gs.get(f"out/{name}")))
        for key, expected in reference(DIGITS / "model.onnx", {"images": images}).items():
            np.testing.assert_allclose(outputs[key], expected, atol=1e-5, strict=True)
