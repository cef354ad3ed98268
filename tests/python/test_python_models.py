"""The Python package's models: their inputs, reports, errors and pickling."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plugbay as pb
from fault_proxy import Reply
from minilm import SENTENCES
from onnx_models import parse, reference, save

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TEXT = """
g (float[batch, 3] x, int64[?] ids, float scale) => (float[batch, 3] y, picked, same)
    <float scale = {2}, float[3] w = {1, 2, 3}> {
    product = Mul(x, scale)
    y = Add(product, w)
    picked = Gather(w, ids)
    same = Identity(x)
}"""


@pytest.fixture
def path(tmp_path):
    return save(parse(TEXT), tmp_path / "model.onnx")


@pytest.fixture
def model(path):
    return pb.load(path)


def test_minilm_gives_onnx_runtimes_answer_on_several_threads(minilm):
    model = pb.load(minilm.model)
    batches = [minilm.inputs(SENTENCES[start : start + 2]) for start in range(0, 8, 2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, batches))
    for batch, outputs in zip(batches[::3], results[::3], strict=True):
        for name, want in reference(minilm.model, batch).items():
            assert_allclose(outputs[name], want, 0, 1e-4, strict=True)


def test_it_describes_its_inputs_and_outputs(model, path):
    assert [(it.name, it.dtype, it.shape) for it in model.inputs] == [
        ("x", np.float32, ("batch", 3)),
        ("ids", np.int64, (None,)),
    ]
    assert list(map(str, model.optional_inputs)) == ["scale: float32[]"]
    assert list(map(str, model.outputs))[:2] == ["y: float32[batch, 3]", "picked: ?[...]"]
    assert repr(model) == f"<plugbay.Model {path} on cpu:0>"


def test_inputs_come_in_order_by_keyword_or_as_a_mapping(model):
    for outputs in (
        model.run(X, [2]),
        model.run(X, ids=[2]),
        model.run({"ids": [2], "x": pb.tensor(X)}),
    ):
        assert_array_equal(outputs["y"], 2 * X + np.float32([1, 2, 3]), strict=True)
        assert outputs["picked"].tolist() == [3]
    assert_array_equal(model.run(X, [], scale=0)["y"], [[1, 2, 3]] * 2)
    with pb.Tape():
        assert_array_equal(model(X, [], scale=0)[0], [[1, 2, 3]] * 2)


@pytest.mark.parametrize(
    "x",
    [X.tolist(), X.astype(">f8"), X.astype("f2", order="F"), X.astype("u1"), X.astype(object)],
    ids=["list", "big-endian float64", "column-major float16", "uint8", "object"],
)
@pytest.mark.parametrize("dtype", [np.int32, np.uint64, ">i2"])
def test_inputs_are_converted_when_no_more_than_precision_is_lost(model, x, dtype):
    outputs = model.run(x, np.array([2, 9, 0], dtype)[::-2])
    assert_array_equal(outputs["same"], X, strict=True)
    assert outputs["picked"].tolist() == [1, 3]


def test_outputs_share_nothing_with_inputs(model):
    x = X.copy()
    array, tensor = model.run(x, [0])["same"], model(x, [0])[2]
    x[:] = -1
    array += 1
    assert_array_equal(array, X + 1)
    assert_array_equal(tensor, X)


def test_each_output_is_the_callers_own_to_change(tmp_path):
    text = """
    g (float[n, 3] x) => (y, again, turned, row, nothing, weight, table) <float[2] w = {1, 2}> {
        y = Neg(x)
        again = Identity(y)
        turned = Transpose(y)
        zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()
        row = Slice(y, zero, one)
        nothing = Slice(y, zero, zero)
        weight = Identity(w)
        sizes = Shape(x)
        table = ConstantOfShape(sizes)
    }"""
    model = pb.load(save(parse(text), tmp_path / "model.onnx"))
    wanted = [-X, -X, -X.T, -X[:1], X[:0], np.float32([1, 2]), np.zeros_like(X)]
    kept = []
    for x in (X, pb.tensor(X), X):
        for array, want in zip(model.run(x).values(), wanted, strict=True):
            assert_array_equal(array, want, strict=True)
            assert array.flags.c_contiguous
            array[...] = len(kept)
            kept.append(array)
    del model
    assert all((array == number).all() for number, array in enumerate(kept))


@pytest.mark.parametrize("is_fed", [True, False])
def test_a_table_that_the_host_made_is_the_callers_own_too(tmp_path, is_fed):
    inputs, constant = ("int64 bins", "") if is_fed else ("", "bins = Constant<value_int = 8>()")
    graph = parse(f"""
    g ({inputs}) => (y)
    <int64 n = {{64}}, int64 rate = {{8000}}, float lo = {{0}}, float hi = {{4000}}> {{
        {constant}
        y = MelWeightMatrix(bins, n, rate, lo, hi)
    }}""")
    model, feeds = (
        pb.load(save(graph, tmp_path / "m.onnx")),
        {"bins": np.array(8)} if is_fed else {},
    )
    for _ in range(3):
        y = model.run(feeds)["y"]
        np.testing.assert_allclose(y, reference(graph, feeds)["y"], 1e-6)
        y[...] = 7


def test_an_output_is_handed_over_and_not_copied(tmp_path):
    path = save(parse("g (float[n] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    model, x = pb.load(path, runtime=pb.Runtime()), np.ones(1 << 18, np.float32)
    y = model.run(x)["y"]
    assert model.device.memory().in_use == y.nbytes
    del y
    assert model.device.memory().in_use == 0


@pytest.mark.parametrize(
    ("inputs", "named", "error", "message"),
    [
        ([X], {}, TypeError, r"'ids' is missing; it takes \(x: float32\[batch, 3\], ids: int64"),
        ([X], {"idz": [0]}, TypeError, "'idz' is not among the inputs"),
        ([X, [0]], {"x": X}, TypeError, "'x' is given twice"),
        ([X, [0], 1], {}, TypeError, "3 inputs were given"),
        ([X, [0.5]], {}, TypeError, "'ids' must be int64, but is float64"),
        ([X, ["a"]], {}, TypeError, "'ids' must be int64, but is text"),
        ([X, np.uint64([2**63])], {}, ValueError, "cannot hold its 9223372036854775808"),
        ([X[0], [0]], {}, ValueError, "needs rank 2, not 1"),
        ([X, [3]], {}, IndexError, "Gather"),
    ],
)
def test_a_wrong_input_is_named(model, inputs, named, error, message):
    with pytest.raises(error, match=message):
        model.run(*inputs, **named)


def test_a_file_that_cannot_be_read_raises_what_open_would(tmp_path, gcs, gcs_double, path):
    (tmp_path / "page.onnx").write_text("<!DOCTYPE html><html></html>")
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        pb.load(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="HTML"):
        pb.load(tmp_path / "page.onnx")
    with pytest.raises(ValueError, match="lost a slash"):
        pb.load(Path("gs://bucket/m.onnx"))
    with pytest.raises(OSError, match="is a folder"):
        pb.load(tmp_path)
    runtime = pb.Runtime(options={"gcs.endpoint": gcs_double.url, "gcs.anonymous": True})
    gcs.put("m.onnx", path.read_bytes())
    assert pb.load(gcs / "m.onnx", runtime=runtime).run(X, [1])["picked"] == 2
    gcs_double.fail("m.onnx", 403, times=None)
    with pytest.raises(PermissionError, match=r"m\.onnx"):
        pb.load(gcs / "m.onnx", runtime=runtime)


def test_a_models_repr_hides_a_signature(serve, path):
    server = serve(lambda request: Reply(200, path.read_bytes()))
    model = pb.load(f"{server.url}/m.onnx?signature=hidden")
    assert "m.onnx" in repr(model) and "hidden" not in repr(model)


def test_fallback_is_warned_of_once_explained_and_refused_when_strict(queue_runtime, path):
    runtime = queue_runtime(kernels="Add,Gather")
    model = pb.load(path, "queue", runtime=runtime)
    routes = {node.op: node for node in model.explain()}
    assert (routes["Add"].route, routes["Add"].kernels) == ("kernel", ["Add (queue)"])
    assert routes["Mul"].route == "fallback" and "Mul" in routes["Mul"].reason
    with pytest.warns(pb.FallbackWarning, match="1 of 4 nodes run on the CPU") as caught:
        for _ in range(3):
            assert model(X, [0])[0].device == runtime.device("queue")
    assert [warning.filename for warning in caught] == [__file__]
    for device in (runtime.device("queue"), pb.Inspector().wrap(runtime.device("queue"))):
        with pytest.raises(NotImplementedError, match="strict"):
            pb.load(path, device, strict=True)
    assert model.to("cpu", strict=True).device == runtime.device("cpu")
    with pytest.raises(ValueError, match="another runtime"):
        pb.load(path, pb.device(), runtime=runtime)


def test_a_model_pickles_as_its_uri_device_and_runtime(python, queue_runtime, path, monkeypatch):
    monkeypatch.chdir(path.parent.parent)
    model = pb.load(path.relative_to(path.parent.parent), "queue:1", runtime=queue_runtime())
    code = f"""
import pickle
model, again = (pickle.loads({pickle.dumps(model)!r}) for _ in range(2))
print(model is again, model.device, model.run([[0, 0, 0]], [0])["y"])
"""
    assert python("-c", code).stdout == "True queue:1 [[1. 2. 3.]]\n"


def test_a_copy_keeps_the_device_and_needs_no_file(path):
    model = pb.load(path, runtime=pb.Runtime(threads=1))
    path.unlink()
    for function in (model, model.with_outputs("picked")):
        for copied in (copy.copy(function), copy.deepcopy(function)):
            assert copied.device == model.device and copied.run(X, [2])["picked"] == 3


def test_unpickling_reads_nothing_and_a_new_load_is_not_mistaken_for_the_old(model, path):
    before = pickle.loads(pickle.dumps(model))
    assert before.run(X, [0])["picked"] == 1
    save(parse(TEXT.replace("{1, 2, 3}", "{7, 8, 9}")), path.with_name("new")).replace(path)
    first, second = pickle.dumps(pb.load(path)), pickle.dumps(pb.load(path))
    assert pickle.loads(first).run(X, [0])["picked"] == 7
    path.unlink()
    unread = pickle.loads(second)
    with pytest.raises(FileNotFoundError):
        unread.run(X, [0])
