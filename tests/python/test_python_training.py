"""The Python package's tape, traced functions and checkpoints."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import plugbay as pb
from onnx_models import reference

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)).astype(np.float32), RNG.normal(size=(3, 2)).astype(np.float32)


def test_gradients_come_in_the_shape_of_the_sources():
    weights = {"w": pb.tensor(W), "b": pb.ones(2), "unused": pb.ones(1)}
    with pb.Tape(weights, persistent=True) as tape:
        y = X @ weights["w"] + weights["b"]
        loss = (y**2).sum()
    upstream = 2 * (X @ W + 1)
    found = tape.gradient(loss, weights)
    assert_allclose(found["w"], X.T @ upstream, 1e-5)
    assert found["unused"].tolist() == [0]
    assert_allclose(tape.gradient(loss, weights["b"]), upstream.sum(0), 1e-5)
    [both] = tape.gradient([y, loss], [weights["b"]], upstream=[y * 0 + 1, loss * 0])
    assert both.tolist() == [5, 5]


def test_gradients_flow_through_indices_and_stop_at_detach_and_the_blocks_end():
    x = pb.tensor([1.0, 2.0, 3.0])
    with pb.Tape(x) as tape:
        y = x[[0, 0]].sum() + x[::-1][0] * 5 + x[x > 1].sum() + (x.detach() * 9).sum()
    with pytest.raises(RuntimeError, match="did not see the target"):
        tape.gradient(y * 100, x)
    assert tape.gradient(y, x).tolist() == [2, 1, 6]
    with pytest.raises(RuntimeError, match="make it persistent"):
        tape.gradient(y, x)


def test_a_target_that_does_not_depend_on_the_source_gives_zeros():
    with ThreadPoolExecutor(1) as pool:
        x, earlier = pb.ones(2), pool.submit(pb.tensor, 3.0).result()
    with pb.Tape(x, persistent=True) as tape:
        targets = [earlier, earlier * 2, pb.tensor(4.0)]
    assert [tape.gradient(target, x).tolist() for target in targets] == [[0, 0]] * 3


def test_nested_tapes_give_a_second_derivative():
    x = pb.tensor(2.0)
    with pb.Tape(x) as outer:
        with pb.Tape(x) as inner:
            y = x * x * x
        slope = inner.gradient(y, x)
    assert (slope.item(), outer.gradient(slope, x).item()) == (12, 12)


def test_a_tape_says_what_it_cannot_follow():
    with pytest.raises(TypeError, match="must be tensors, not ndarray"):
        pb.Tape(W)
    with pytest.raises(ValueError, match="floating-point"):
        pb.Tape(pb.tensor([1]))
    with pb.Tape() as tape:
        x = pb.ones(1)
    with pytest.raises(RuntimeError, match="not on the tape"):
        tape.gradient(x, x)


def test_a_custom_gradient_replaces_the_true_one_even_inside_a_function():
    @pb.custom_gradient(lambda inputs, outputs, gradients: [gradients[0] * inputs[0] ** 2, None])
    def scaled(x, y, *, by):
        """Its own."""
        return (x * y).apply("Round") * by

    x, y = pb.tensor([1.4, 3.0]), pb.ones(2)
    traced = pb.trace(lambda x, y: scaled(x, y, by=2), {"x": x, "y": y})
    for function in (lambda x, y: scaled(x, y, by=2), traced):
        with pb.Tape(x) as outer:
            with pb.Tape(x, y) as tape:
                result = function(x, y)
            dx, dy = tape.gradient(result, [x, y])
        assert (result.tolist(), dy.tolist()) == ([2, 6], [0, 0])
        assert_allclose([dx, outer.gradient(dx, x)], [[1.96, 9], [2.8, 6]], 1e-6)
    assert scaled.__doc__ == "Its own."


def test_an_exception_in_a_callback_reaches_the_caller_as_it_was_raised():
    mine = KeyError("mine")

    def fail(*_):
        raise mine

    x = pb.ones(2)
    with pb.Tape(x) as tape:
        y = pb.custom_gradient(fail)(lambda x: x + 1)(x)
    for attempt in (
        lambda: tape.gradient(y, x),
        lambda: pb.custom_gradient(print)(fail)(x),
        lambda: pb.trace(fail, {"x": x}),
    ):
        with pytest.raises(KeyError) as raised:
            attempt()
        assert raised.value is mine
    with pytest.raises(ValueError, match="Add"):
        x + pb.ones(3)


@pytest.fixture
def layer():
    w = pb.tensor(W)

    def body(x):
        hidden = (x @ w.named("w")).named("hidden")
        return hidden.relu() + pb.full(2, 0.25) * np.float32(2), hidden[-1, ::-1], x[1:].sum()

    return pb.trace(body, {"x": ("float32", ["batch", 3])}, ["y", "last", "total"])


def test_a_traced_function_runs_prints_and_saves_as_onnx(layer, tmp_path):
    expected = {"y": np.maximum(X @ W, 0) + 0.5, "last": (X @ W)[-1, ::-1], "total": X[1:].sum()}
    layer.save(tmp_path / "layer.onnx")
    called = dict(zip(expected, layer(X), strict=True))
    for outputs in (layer.run(X), called, reference(tmp_path / "layer.onnx", {"x": X})):
        for name, want in expected.items():
            assert_allclose(outputs[name], want, 1e-5)
    assert "hidden: float32[?, 2] = MatMul(x, w)" in str(layer)
    assert repr(layer).startswith("<plugbay.Function (x: float32[batch, 3]) -> (y: float32[?, 2]")
    with pytest.raises(TypeError, match="`save` this"):
        pickle.dumps(layer)


def test_a_functions_values_and_weights_can_be_reached(layer):
    assert "hidden" in layer.values() and list(layer.weights()) == ["w"]
    hidden = layer.with_outputs("hidden")
    assert_allclose(hidden.with_weights({"w": 2.0 * W.astype(float)})(X), 2 * X @ W, 1e-5)
    with pb.Tape(hidden.weights()) as tape:
        y = hidden(X)
    assert_allclose(tape.gradient(y, hidden.weights())["w"], X.T @ np.ones((5, 2)), 1e-5)
    with pytest.raises(ValueError, match='no weight "v"'):
        layer.with_weights({"v": W})


def test_a_training_step_can_be_traced_whole():
    def step(w):
        with pb.Tape(w) as tape:
            loss = ((X @ w) ** 2).sum()
        return w - 0.01 * tape.gradient(loss, w)

    assert_allclose(pb.trace(step, {"w": W})(W), W - 0.02 * X.T @ X @ W, 1e-5)


def test_a_traced_tensor_has_no_value():
    with pytest.raises(RuntimeError, match="belongs to a trace"):
        pb.trace(lambda x: x if x.sum() > 0 else -x, {"x": X})
    with pytest.raises(TypeError, match="needs an example"):
        pb.trace(abs, {"x": (2, 3)})


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.sum() / x.shape[0],
        lambda x: x * (1 / x.size),
        lambda x: x.maximum(x.shape[0]),
        lambda x: x[: x.shape[0]],
        lambda x: x * (1.0 / x.shape[0]),
        lambda x: x / int(x.shape[0]),
        lambda x: x / np.prod(x.shape),
        lambda x: x / np.sqrt(x.shape[0]),
        lambda x: sum(x[row] for row in range(x.shape[0])),
        lambda x: x if x.shape[0] > 1 else -x,
    ],
)
def test_a_size_that_may_vary_is_no_number(body):
    declared = {"x": ("float32", ["batch", 3])}
    with pytest.raises(TypeError, match="this size may vary"):
        pb.trace(body, declared)
    assert pb.trace(lambda x: x.reshape(x.shape[0], 1, x.shape[1]), declared)(X).shape == (5, 1, 3)


def test_a_tensor_whose_size_may_vary_is_shown_and_indexed():
    def body(x):
        assert "(-1, 3)" in repr(x)
        return x[x[:, 0] > 0], x[-1], x[1::2, None], x[:, [2, 0]], x[pb.tensor(X[:, 1] > 0)]

    wanted = X[X[:, 0] > 0], X[-1], X[1::2, None], X[:, [2, 0]], X[X[:, 1] > 0]
    function = pb.trace(body, {"x": ("float32", ["batch", 3])}, list("abcde"))
    for got, want in zip(function(X), wanted, strict=True):
        assert_array_equal(got.numpy(), want)


@pytest.mark.parametrize("op", ["GridSample", "Trilu", "LRN", "ConvTranspose"])
def test_a_traced_gradient_saves_as_ops_that_onnx_runtime_has(tmp_path, op):
    x = np.random.default_rng(0).standard_normal((1, 4, 3, 3), np.float32)
    seconds = {"GridSample": x[:, :2, :, :2], "Trilu": np.int64(1), "ConvTranspose": x[0, :, None]}
    others = [seconds[op]] if op in seconds else []

    def gradient(x):
        with pb.Tape(x) as tape:
            y = x.apply(op, *map(pb.tensor, others), **({"size": 3} if op == "LRN" else {})) ** 2
        return tape.gradient(y, x)

    pb.trace(gradient, {"x": ("float32", x.shape)}, "g").save(tmp_path / "g.onnx")
    saved = reference(tmp_path / "g.onnx", {"x": x})["g"]
    np.testing.assert_allclose(saved, gradient(pb.tensor(x)).numpy(), 1e-5, 1e-6)


def test_a_checkpoint_is_a_safetensors_file(tmp_path, queue_runtime):
    path, device = tmp_path / "new/step.safetensors", queue_runtime().device("queue")
    pb.save_checkpoint(path, {"w": pb.tensor(W, device=device), "x": X.T, "step": 7})
    loaded = pb.load_checkpoint(path, device)
    assert loaded["w"].device == device
    for found in (safetensors.numpy.load_file(path), loaded):
        for name, want in {"w": W, "x": X.T, "step": np.array(7)}.items():
            assert_array_equal(np.asarray(found[name]), want, strict=True)
    with pytest.raises(FileNotFoundError, match="absent"):
        pb.load_checkpoint(tmp_path / "absent.safetensors")
