"""A write by another library, to memory that it lent or was lent, reaches nothing that was kept."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import onnx_models as models
import plugbay as pb

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

W = np.arange(1, 65, dtype="f4")
TEXT = """
g (float[n] x) => (y, same, view, folded, by_shape) {
    y = Mul(x, w)
    same = Identity(w)
    view = Flatten(w)
    folded = Neg(w)
    size = Shape(x)
    by_shape = ConstantOfShape<value = float[1] {7}>(size)
}"""


class Legacy:
    """Hides that a tensor knows DLPack's versions."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


EXPORTS = {
    "versioned": np.from_dlpack,
    "legacy": lambda tensor: np.from_dlpack(Legacy(tensor)),
    "__array__": np.asarray,
    "__array_function__": np.ravel,
}


def scribble(array):
    """Writes as PyTorch does, whatever the flags say."""
    assert array.flags.c_contiguous
    ctypes.memset(array.ctypes.data, 0, array.nbytes)
    assert not array.any()


@pytest.fixture(params=EXPORTS)
def export(request):
    return EXPORTS[request.param]


@pytest.fixture(params=["cpu", "queue"])
def device(request, queue_runtime):
    """The second has memory of its own, which the host can reach."""
    return queue_runtime(host_memory=True).device(request.param)


def load(tmp_path, device):
    built = models.parse(TEXT)
    built.graph.initializer.extend(models.model([], {}, [], {"w": W}).graph.initializer)
    return pb.load(models.save(built, tmp_path / "m.onnx"), device)


def test_weights_and_constants_are_not_changed_through_an_export(tmp_path, device, export):
    model = load(tmp_path, device)
    for _ in range(3):
        y, same, view, folded, by_shape = model(W)
        for got, want in zip(
            (y, same, view, folded, by_shape), (W * W, W, [W], -W, 0 * W + 7), strict=True
        ):
            assert_array_equal(got.numpy().ravel(), np.ravel(want))
            if 0 not in (array := export(got)).strides:
                scribble(array)
        scribble(export(model.weights()["w"]))
        scribble(export(model.weights()["w"][:8]))
    assert_array_equal(model.weights()["w"].numpy(), W)


def test_a_checkpoint_and_its_file_are_not_changed(tmp_path, export):
    pb.save_checkpoint(tmp_path / "c", {"a": W, "b": -W})
    loaded = pb.load_checkpoint(tmp_path / "c")
    scribble(export(loaded["a"]))
    assert_array_equal(loaded["b"].numpy(), -W)
    assert_array_equal(pb.load_checkpoint(tmp_path / "c")["a"].numpy(), W)


@pytest.mark.parametrize("export", ["versioned", "legacy"], indirect=True)
def test_a_tensor_is_not_changed_through_its_view_nor_a_view_through_its_tensor(device, export):
    x = pb.tensor(W, device=device) + 0
    part = x[:8]
    scribble(export(part))
    scribble(export(x))
    assert_array_equal(part.numpy(), W[:8])


def test_what_a_tape_kept_is_not_changed_through_an_export(device, export):
    x = pb.tensor(W / 64, device=device)
    earlier = export(x)
    with pb.Tape(x) as tape:
        y = (x * x).exp()
    scribble(earlier)
    scribble(export(y))
    scribble(export(y[:8]))
    want = 2 * (W / 64) * np.exp((W / 64) ** 2)
    np.testing.assert_allclose(tape.gradient(y, x).numpy(), want, 1e-5)


def imported(device):
    array = W.copy()
    return pb.from_dlpack(array, device=device, copy=False), array


def lent(device):
    tensor = pb.tensor(W, device=device)
    return tensor, np.from_dlpack(tensor, copy=False)


def copied(device):
    array = W.copy()
    return pb.tensor(array, device=device), array


@pytest.mark.parametrize("share", [imported, lent, copied, lambda _: (array := W.copy(), array)])
def test_weights_traces_and_tapes_keep_nothing_that_another_library_can_write(
    tmp_path, device, share
):
    (given, memory), x = share(device), pb.ones(64, device=device)
    replaced = load(tmp_path, device).with_weights({"w": given})
    traced = pb.trace(lambda x: x * given, {"x": W}, "y", device=device)
    with pb.Tape(x) as tape:
        y = x * given
    scribble(memory)
    for function in (replaced, traced):
        assert_array_equal(function.run(W)["y"], W * W)
        assert_array_equal(next(iter(function.weights().values()), pb.tensor(W)).numpy(), W)
    assert_array_equal(tape.gradient(y, x).numpy(), W)


def test_a_tape_still_follows_an_imported_weight_that_was_copied(tmp_path):
    weight = pb.from_dlpack(W.copy())
    model = load(tmp_path, "cpu").with_weights({"w": weight}).with_outputs("y")
    with pb.Tape(weight) as tape:
        y = model(3 * W)
    assert_array_equal(tape.gradient(y, weight).numpy(), 3 * W)


def test_a_fresh_result_is_shared_any_number_of_times(device):
    model = pb.trace(lambda x: x + x, {"x": W}, device=device)
    x = pb.tensor(W, device=device)
    for fresh in (x, x + x, (x + x).reshape(8, 8).T, model(W)):
        first, second = np.from_dlpack(fresh, copy=False), np.from_dlpack(fresh)
        assert np.shares_memory(first, second) and not first.flags.writeable
    x = pb.tensor(W) + 1
    assert np.shares_memory(np.asarray(x, copy=False), np.from_dlpack(x, copy=False))
    assert np.shares_memory(np.asarray(x[8:], copy=False), np.asarray(x))


def test_a_copy_that_is_needed_and_forbidden_is_an_error(tmp_path):
    model = load(tmp_path, "cpu")
    weight, read_only = model.weights()["w"], W.copy()
    read_only.flags.writeable = False
    for tensor in (weight, pb.from_dlpack(read_only, copy=False)):
        with pytest.raises(BufferError, match="allow a copy"):
            np.from_dlpack(tensor, copy=False)
        with pytest.raises(ValueError, match="without a copy"):
            np.asarray(tensor, copy=False)
    fresh = weight + 0
    with pytest.raises(BufferError, match="legacy DLPack cannot say"):
        fresh.__dlpack__(copy=False)
    scribble(EXPORTS["legacy"](fresh))
    assert_array_equal(fresh.numpy(), W)
