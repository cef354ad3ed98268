"""The Python package's tensors give NumPy's answers."""

import copy
import operator
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import plugbay as pb

DTYPES = [np.dtype(code) for code in "?bhilBHILefd"] + [np.dtype(ml_dtypes.bfloat16)]
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def same(tensor, expected):
    assert isinstance(tensor, pb.Tensor)
    assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)], ids=str)
def test_every_dtype_and_shape_comes_back_as_it_went(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    tensor = pb.tensor(array)
    assert (tensor.dtype, tensor.shape, tensor.size) == (dtype, shape, array.size)
    same(tensor, array)
    same(pickle.loads(pickle.dumps(tensor)), array)


LAYOUTS = {
    "column-major": np.asfortranarray(GRID),
    "reversed with gaps": GRID[::-1, :, ::-2],
    "broadcast": np.broadcast_to(GRID[0, 0], (3, 4)),
    "big-endian": GRID.astype(">f4"),
    "misaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
    "a field of records": np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"],
    "unmasked": np.ma.array(GRID),
}


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_an_array_of_any_layout_has_its_values(array):
    same(pb.tensor(array) + 1, np.array(array.tolist(), np.float32) + 1)


def test_pythons_floats_are_float32_and_other_data_keeps_its_type():
    same(pb.tensor([[1, 2.5]]), np.float32([[1, 2.5]]))
    same(pb.tensor([1, 2]), np.int64([1, 2]))
    same(pb.tensor(True), np.array(True))
    same(pb.tensor(np.float64(0.1)), np.array(0.1))
    same(pb.tensor([np.array([0.1]), np.array([0.2])]), np.array([[0.1], [0.2]]))
    same(pb.tensor([[pb.tensor(0.1, "float64")]]), np.array([[0.1]]))
    same(pb.tensor([[]]), np.float32([[]]))
    same(pb.tensor([0.1], "float64"), np.array([0.1]))
    same(pb.tensor(np.array([1, 2.5], object)), np.array([1, 2.5]))
    same(pb.full((2, 1), 2**62 + 1), np.full((2, 1), 2**62 + 1))
    same(pb.full(2, 0.5), np.float32([0.5, 0.5]))
    same(pb.zeros((), bool), np.array(False))
    same(pb.ones([2], np.int8), np.ones(2, np.int8))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (["a"], TypeError, "cannot hold text"),
        ([1j], TypeError, "cannot hold complex128"),
        ([None], TypeError, "cannot hold object"),
        (np.array(["2020-01-01"], "M8[D]"), TypeError, "cannot hold datetime64"),
        ([[1], [2, 3]], ValueError, "inhomogeneous"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "no mask"),
    ],
)
def test_data_that_no_tensor_holds_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        pb.tensor(data)


def test_no_array_can_change_a_tensor():
    source = GRID.copy()
    tensor = pb.tensor(source)
    source[:] = tensor.numpy()[:] = np.array(tensor)[:] = -1
    view = np.asarray(tensor, copy=False)
    assert np.shares_memory(view, np.asarray(tensor))
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tensor.T, copy=False)
    del tensor
    assert_array_equal(view, GRID)


ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
CASES = [(name, np.float32) for name in [*ARITHMETIC, "truediv"]]
CASES += [(name, np.int32) for name in [*ARITHMETIC, "and_", "or_", "xor"]]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_operators_take_tensors_arrays_lists_and_numbers_on_either_side(name, dtype):
    op = getattr(operator, name)
    a, b = np.array([[-7, 7, 3], [-6, 1, 9]], dtype), np.array([2, -2, 3], dtype)
    for other, plain in [(pb.tensor(b), b), (b, b), (b.tolist(), b), (-3, -3), (np.int64(3), 3)]:
        same(op(pb.tensor(a), other), op(a, plain))
        same(op(other, pb.tensor(a)), op(plain, a))


def test_the_other_operators():
    x, flags = pb.tensor(GRID), GRID > 5
    same(-abs(+x - 9), -abs(GRID - 9))
    same(x @ GRID[0].T, GRID @ GRID[0].T)
    same(GRID[0] @ x[1].T, GRID[0] @ GRID[1].T)
    assert_allclose(x**2 + 1.5**x, GRID**2 + 1.5**GRID, 1e-6)
    same(~(x > 5) ^ (True & (x < 9) | flags), ~flags ^ ((GRID < 9) | flags))
    same(~pb.tensor([5, -1]), np.array([-6, 0]))
    same(pb.tensor([1, -1]) + (2**62 + 1), np.array([2**62 + 2, 2**62]))
    same(pb.tensor([-128, 127], "int8") // 3, np.int8([-128, 127]) // 3)
    same(pb.tensor([1.0, -1.0], "float64") // 0.1, np.array([1.0, -1.0]) // 0.1)
    same(pb.tensor([1.0, -1.0]) // 0, np.float32([np.inf, -np.inf]))
    same(pb.tensor([1.0, -1.0]) // np.inf, np.float32([1, -1]) // np.inf)
    assert (x == None) is False and x != "text" and x in {x}  # noqa: E711


@pytest.mark.parametrize(
    ("compute", "error", "message"),
    [
        (lambda x: x + 0.5, ValueError, "int8 cannot hold 0.5"),
        (lambda x: x + 300, ValueError, "int8 cannot hold 300"),
        (lambda x: x + np.array([300]), ValueError, "cannot hold its 300"),
        (lambda x: x + np.array([0.5]), TypeError, "must be int8, but is float64"),
        (lambda x: x + x.astype("float32"), ValueError, "int8.*float32"),
        (lambda x: x + "a", TypeError, "unsupported operand"),
        (lambda x: x + pb.ones(2, "int8"), ValueError, r"Add: .*\[3\].*\[2\]"),
        (lambda x: x / 2, TypeError, "floating-point"),
        (lambda x: x.mean(), TypeError, "floating-point"),
        (lambda x: x // 0, ValueError, "zero"),
        (lambda x: x.sum(axis=4), ValueError, "axis"),
        (lambda x: x.astype(str), TypeError, "cannot hold text"),
        (lambda x: bool(x), ValueError, "not one element"),
        (lambda x: x.apply("Rellu"), NotImplementedError, "Rellu"),
        (lambda x: x.apply("Abs", axis={}), TypeError, "the attribute axis"),
        (lambda x: x.to(np.float16), TypeError, "a device is"),
        (lambda x: x.to("gpu"), ValueError, "no device gpu"),
        (lambda x: x.expand(2**58, 3).numpy(), MemoryError, "cpu"),
        (lambda x: list(x[0]), TypeError, "no known length"),
    ],
)
def test_a_mistake_raises_what_python_would(compute, error, message):
    with pytest.raises(error, match=message):
        compute(pb.tensor([1, 2, 3], "int8"))


def test_methods_agree_with_numpy_and_scipy():
    a = np.random.default_rng(0).uniform(0.1, 2, (2, 3, 4))
    x = pb.tensor(a)
    pairs = [(getattr(x, n)(), getattr(np, n)(a)) for n in ("sqrt", "exp", "log", "sin", "cos")]
    for name in ("sum", "mean", "max", "min"):
        for axis in (None, -1, (0, 2), ()):
            for keep in (False, True):
                pairs += [tuple(getattr(it, name)(axis, keepdims=keep) for it in (x, a))]
    normal = (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.5)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (0, 0), (1, 1)]), 2, 2)
    convolved = np.einsum("ncwk,mck->nmw", windows[:, :, ::2], a[..., :2]) + np.array([[1], [2]])
    pairs += [
        ((x - 1).abs(), abs(a - 1)),
        ((x - 1).relu(), np.maximum(a - 1, 0)),
        (x.tanh(), np.tanh(a)),
        (x.erf(), special.erf(a)),
        (x.sigmoid(), special.expit(a)),
        (x.gelu(), a * special.ndtr(a)),
        (x.maximum(1).minimum(a[0]), np.minimum(np.maximum(a, 1), a[0])),
        (x.where(a > 1, -1), np.where(a > 1, a, -1)),
        ((x > 1).sum(0), (a > 1).sum(0)),
        (x.argmax(), a.argmax()),
        (x.argmax(1), a.argmax(1)),
        (x.reshape(4, -1).T, a.reshape(4, -1).T),
        (x.reshape((24,)), a.ravel()),
        (x.permute(2, 0, 1).swapaxes(0, -1), a.transpose(2, 0, 1).swapaxes(0, -1)),
        (x.unsqueeze(1).expand(2, 5, 3, 4), np.broadcast_to(a[:, None], (2, 5, 3, 4))),
        (x[:1].squeeze(0), a[0]),
        (pb.concat(x.split([1, 3], -1)[::-1], -1), np.roll(a, -1, -1)),
        (pb.stack(x, 1), np.stack(list(a), 1)),
        (x.sizes(), np.array(a.shape)),
        (x.softmax(), special.softmax(a, -1)),
        (x.log_softmax(0), special.log_softmax(a, 0)),
        (x.layer_norm(a[0, 0], a[0, 1], epsilon=0.5), normal * a[0, 0] + a[0, 1]),
        (x.conv(a[..., :2], [1, 2], stride=2, padding=1), convolved),
        (x.max_pool(2), a.reshape(2, 3, 2, 2).max(-1)),
        (x[0].cross_entropy([3, 0, 1]), -special.log_softmax(a[0], 1)[range(3), [3, 0, 1]].mean()),
    ]
    for number, (got, expected) in enumerate(pairs):
        assert_allclose(got.numpy(), expected, 1e-6, strict=True, err_msg=str(number))


def test_any_op_is_called_by_name_with_attributes():
    a = GRID[0] - 5
    x, cpu = pb.tensor(a), pb.device()
    same(x.apply("LeakyRelu", alpha=2), np.where(a > 0, a, 2 * a))
    same(x.apply("Transpose", perm=(np.int64(1), 0)), a.T)
    same(x.apply("Pad", [0, 1, 0, 0], mode="edge"), np.pad(a, [(0, 0), (1, 0)], "edge"))
    same(cpu.call("Clip", x.astype("float64"), None, 0.1), np.minimum(a.astype(float), 0.1))
    same(cpu.call("ConstantOfShape", [2], value=np.int8([7])), np.int8([7, 7]))
    values, indices = cpu.call("TopK", x, [1], outputs=2, largest=False)
    same(values, a[:, :1])
    same(indices, np.zeros((3, 1), int))


def random_key(rng, shape):
    def one(size):
        def bound():
            return rng.choice([None, rng.randint(-size - 2, size + 2)])

        indices = [rng.randrange(-size, size) for _ in range(2)]
        return rng.choice(
            [
                indices[0],
                slice(bound(), bound(), rng.choice([None, 1, 2, -1, -3])),
                slice(None),
                indices,
                np.int32(indices)[:, None],
                np.arange(size) < 2,
            ]
        )

    cut, resume = sorted(rng.randint(0, len(shape)) for _ in range(2))
    key = [one(size) for size in shape[:cut]]
    if rng.random() < 0.6:
        key += [..., *(one(size) for size in shape[resume:])]
    for _ in range(rng.choice([0, 0, 1, 2])):
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


def test_random_indices_select_what_numpys_do():
    rng, array = random.Random(0), np.arange(120).reshape(2, 3, 4, 5)
    tensor = pb.tensor(array)
    for _ in range(1500):
        key = random_key(rng, array.shape)
        assert_array_equal(tensor[key].numpy(), array[key], strict=True, err_msg=str(key))


def test_every_row_and_slice_of_rows_is_numpys():
    array, bounds = GRID[0], [None, *range(-5, 6)]
    tensor = pb.tensor(array)
    slices = [slice(a, b, step) for a in bounds for b in bounds for step in (None, -1)]
    for key in [*range(-3, 3), *slices]:
        same(tensor[key], array[key])


def test_tensors_index_tensors_and_slices_are_views():
    x = pb.tensor(GRID)
    same(x[x > 20], GRID[GRID > 20])
    same(x[:, x[0] > 8], GRID[:, GRID[0] > 8])
    same(x[pb.tensor([1, 0], "uint8"), pb.tensor(2)], GRID[[1, 0], 2])
    same(x[[]], GRID[[]])
    same(x[:: 10**30, : pb.tensor(2)], GRID[:1, :2])
    assert np.shares_memory(np.asarray(x[1, 1:]), np.asarray(x))


@pytest.mark.parametrize(
    "key", [2, -3, (0, -4), (0, 0, 0, 0), (..., ...), 0.5, "a", [2], [0.5], [True], True], ids=str
)
def test_a_wrong_index_is_an_index_error(key):
    with pytest.raises(IndexError):
        pb.tensor(GRID)[key].numpy()


def test_a_tensor_serves_as_a_number_a_sequence_and_an_array():
    x = pb.tensor(GRID)
    assert (float(x.max()), int(x[0, 1, 1] / 2), bool(x[0, 0, 0])) == (23.0, 2, False)
    assert pb.tensor([2**63 - 1]).item() == 2**63 - 1
    assert f"{x.mean():.2f}" == "11.50" and "abc"[pb.tensor(1)] == "b"
    assert len(x) == 2 and [row.tolist() for row in x] == GRID.tolist()
    assert np.sum(x) == 276 and np.mean(x, axis=0).shape == (3, 4)
    assert_array_equal(np.concatenate([x, np.sqrt(x)]), np.concatenate([GRID, np.sqrt(GRID)]))
    same(copy.deepcopy(x), GRID)


def test_repr_shows_values_and_never_fetches_a_huge_tensor():
    assert repr(pb.tensor([[1.5], [2]])) == (
        "Tensor([[1.5],\n        [2. ]], dtype=float32, device=cpu:0)"
    )
    assert "..., 1997, 1998, 1999], shape=(2000,)" in repr(pb.tensor(np.arange(2000)))
    assert repr(pb.zeros((2**20, 2**20))) == (
        "Tensor(shape=(1048576, 1048576), dtype=float32, device=cpu:0)"
    )


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_a_sum_of_narrow_integers_does_not_wrap(dtype):
    image = np.full((40, 40), 100, dtype)
    same(pb.tensor(image).sum(), np.int64(160_000))


@pytest.mark.parametrize(("dtype", "huge"), [("f2", 1e5), ("f2", 1e8), ("f4", 1e40)])
def test_a_number_outside_a_tensors_range_keeps_its_value(dtype, huge):
    x = np.array([0, 1e-3, 1000, 60000], dtype)
    for compute in [lambda x: x / huge, lambda x: x * huge, lambda x: (1 / huge) * x]:
        with np.errstate(over="ignore"):
            same(compute(pb.tensor(x)), compute(x.astype("f8")).astype(dtype))


def test_a_number_is_compared_as_the_tensor_holds_it_unless_it_would_vanish():
    x = pb.tensor(np.float16([0, 1e-5]))
    assert [(x == 1e-5).tolist(), (x < 1e-8).tolist()] == [[False, True], [True, False]]


@pytest.mark.parametrize(
    "share", [lambda y: y[1:], lambda y: y.numpy()[1:], lambda y: np.from_dlpack(y)[1:]]
)
def test_what_shares_a_dropped_tensors_memory_outlasts_the_next_ops(share):
    x = pb.tensor(np.float32([1, 2, 3, 4]))
    shared = share(x + x)
    for _ in range(3):
        same(x * x - x, np.float32([0, 2, 6, 12]))
    assert shared.tolist() == [4, 6, 8]
