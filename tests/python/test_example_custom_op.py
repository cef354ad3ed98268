"""examples/custom-op, used from ONNX models and compared with NumPy."""

import subprocess
import sys

import numpy as np
import pytest

import out_of_tree
from onnx_models import model, node, save


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return out_of_tree.build("custom-op", tmp_path_factory.mktemp("custom-op"))


def euclidean(a, b):
    return np.linalg.norm(a[:, None].astype(float) - b, axis=2)


def cosine(a, b, epsilon=1e-8):
    a, b = a.astype(float), b.astype(float)
    lengths = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return 1 - a @ b.T / np.maximum(lengths, epsilon)


def rows(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def distance(folder, inputs, **attributes):
    op = node("Distance", "a b", "y", domain="com.example", **attributes)
    return save(model([op], inputs, ["y"]), folder / "distance.onnx")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "m", "d"), [(3, 5, 2), (61, 47, 384), (0, 2, 3), (2, 3, 0)])
@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, euclidean),
        ({"metric": "cosine"}, cosine),
        ({"metric": "cosine", "epsilon": 384.0}, lambda a, b: cosine(a, b, 384)),
    ],
)
def test_distances_agree_with_numpy(plugbay, library, dtype, n, m, d, attributes, expected):
    a, b = rows((n, d), (m, d), dtype=dtype)
    path = distance(plugbay.folder, {"a": a, "b": b}, **attributes)
    y = plugbay.run(path, {"a": a, "b": b}, "--plugin", library, "--threads", 3).outputs["y"]
    tolerance = 1e-6 if dtype == np.float32 else 1e-12
    np.testing.assert_allclose(y, expected(a, b).astype(dtype), rtol=tolerance, strict=True)


def test_the_examples_model_finds_the_nearest_rows(plugbay, library):
    script = library.parent / "make_model.py"
    subprocess.run([sys.executable, script], cwd=plugbay.folder, check=True)
    queries, items = rows((7, 16), (40, 16))
    inputs = {"queries": queries, "items": items}
    outputs = plugbay.run("nearest.onnx", inputs, "--plugin", library).outputs
    np.testing.assert_array_equal(outputs["best"], cosine(queries, items).argmin(axis=1))
    assert "com.example.Distance" in plugbay.fails("run", "nearest.onnx", "--random-inputs")


@pytest.mark.parametrize(
    ("b", "attributes", "complaint"),
    [
        ((np.float32, [4, 5]), {}, "expected [n, d] and [m, d], got [2, 3] and [4, 5]"),
        ((np.float32, [3]), {}, "got [2, 3] and [3]"),
        ((np.float32, [4, "d"]), {}, "got [2, 3] and [4, 7]"),
        ((np.float64, [4, 3]), {}, "A is float32 but B is float64"),
        ((np.float32, [4, 3]), {"metric": "taxi"}, 'metric is "taxi"; use "euclidean"'),
        ((np.float32, [4, 3]), {"metric": 1}, "metric"),
        ((np.float32, [4, 3]), {"metrik": "cosine"}, "metrik"),
    ],
)
def test_a_wrong_node_is_refused_by_its_cause(plugbay, library, b, attributes, complaint):
    path = distance(plugbay.folder, {"a": (np.float32, [2, 3]), "b": b}, **attributes)
    given = np.zeros([7 if size == "d" else size for size in b[1]], b[0])
    np.savez(plugbay.folder / "in.npz", a=np.zeros((2, 3), np.float32), b=given)
    message = plugbay.fails("run", path, "--plugin", library, "--input", "in.npz")
    assert "Distance" in message and complaint in message


def test_it_passes_the_check(plugbay, library):
    assert any("Distance" in name for name in out_of_tree.passed_cases(plugbay, library))
