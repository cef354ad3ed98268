"""NumPy's side of tensors: dtypes, and data of any layout made fit for the runtime and back."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plugbay._native import Tensor
from plugbay._sizes import spelled
from plugbay._tensors import from_dlpack

Array: TypeAlias = NDArray[Any]

# `repr` shows no values of a larger tensor, since it would have to fetch them all.
_MOST_SHOWN = 1 << 22


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16 of its own, and this one is what JAX and onnx use."""
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (It tells NumPy the name.)
    return np.dtype(name)


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind in "SUT" else dtype.name


def name_of(dtype: Any) -> str:
    """The name of whatever NumPy takes as a dtype, which it is slow to spell."""
    if dtype is None:
        raise TypeError("a dtype is needed here, not None")
    return _name(dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype))


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if _name(dtype) == "bfloat16" else dtype.kind


def _as_array(data: Any) -> Array:
    if type(data) is np.ndarray and data.dtype.kind != "O":
        return data
    if isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise ValueError("a tensor has no mask; use `filled` to say what stands in those places")
    try:
        array = np.asarray(data)
    except TypeError:
        if not hasattr(data, "__dlpack__"):
            raise
        # Such as PyTorch's in bfloat16, or on a GPU.
        return from_dlpack(data)._view()
    # Tables with columns of several types come as objects.
    return np.array(array.tolist()) if array.dtype.kind == "O" and array.size else array


def _laid_out(array: Array, dtype: np.dtype[Any], copy: bool) -> Array:
    return array.astype(dtype if dtype.isnative else dtype.newbyteorder("="), order="C", copy=copy)


def dense(data: Any, floats: str = "float32") -> Array:
    """A copy of data with its own dtype, or with `floats` for those of Python."""
    array = _as_array(data)
    is_python_float = array.dtype == np.float64 and _is_plain(data)
    return _laid_out(array, dtype_named(floats) if is_python_float else array.dtype, True)


def _is_plain(data: Any) -> bool:
    """Whether it holds Python's own numbers, and not arrays. The first stands for the rest."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, list | tuple | range | int | float) and not isinstance(data, np.generic)


def converted(data: Any, dtype: Any) -> Array:
    """A copy of data, converted to a dtype as NumPy would."""
    target = dtype_named(name_of(dtype))
    # NumPy refuses one of Python's integers that does not fit, where it wraps an array's.
    array = _as_array(data) if hasattr(data, "dtype") else np.asarray(data, target)
    return _laid_out(array, target, True)


def fitted(data: Any, dtype: str, copy: bool = True, subject: str = "an operand") -> Array:
    """Data in a dtype that it was not asked in, if only the precision of floats is lost."""
    array, target = _as_array(data), dtype_named(dtype)
    if array.dtype == target or not array.size:
        return _laid_out(array, target, copy)
    given, wanted = _kind(array.dtype), _kind(target)
    if given not in ("biuf" if wanted == "f" else "biu"):
        name = _name(array.dtype)
        raise TypeError(f"{subject} must be {dtype}, but is {name}; convert it with `astype`")
    if wanted != "f":
        least, most = (0, 1) if wanted == "b" else (np.iinfo(target).min, np.iinfo(target).max)
        for value in (int(array.min()), int(array.max())):
            if not least <= value <= most:
                raise ValueError(f"{subject} must be {dtype}, which cannot hold its {value}")
    return _laid_out(array, target, copy)


def parts(array: Array) -> tuple[np.dtype[Any], tuple[int, ...], Array]:
    """The dtype, shape and bytes of an array that is laid out as a tensor is."""
    holds_bytes = array.dtype.kind not in "OT" and array.size
    return array.dtype, array.shape, array.reshape(-1).view(np.uint8) if holds_bytes else _NOTHING


_NOTHING = np.empty(0, np.uint8)


def owned(array: Array) -> Array:
    """An array that shares no tensor's memory."""
    return array if array.flags.writeable else array.copy()


def for_numpy(tensor: Tensor, dtype: Any, copy: bool | None) -> Array:
    """`Tensor.__array__`."""
    if not copy and (dtype is None or np.dtype(dtype) == tensor.dtype):
        return tensor._lend(may_copy=copy is None)
    if copy is False and tensor.size != 0:
        raise ValueError(f"{_described(tensor)} cannot become that array without a copy")
    array = tensor._view()
    return owned(array if dtype is None else array.astype(dtype, copy=False))


def on_arrays(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`Tensor.__array_function__`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value._lend(may_copy=True)
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

    # That attribute is the function without the dispatch, which a tensor left over would repeat.
    direct = getattr(function, "_implementation", function)
    return direct(*plain(args), **{key: plain(value) for key, value in kwargs.items()})


def _described(tensor: Tensor) -> str:
    return f"Tensor(shape={tensor.shape}, dtype={tensor.dtype}, device={tensor.device})"


def shown(tensor: Tensor) -> str:
    """`Tensor.__repr__`."""
    if not 0 < spelled(tensor.size) <= _MOST_SHOWN:
        return _described(tensor)
    try:
        array = tensor._view()
    except RuntimeError:  # It has no one value: it is traced, or has parts.
        return _described(tensor)
    values = np.array2string(array, separator=", ", prefix="Tensor(")
    shape = f"shape={tensor.shape}, " if "..." in values else ""
    return f"Tensor({values}, {shape}dtype={tensor.dtype}, device={tensor.device})"
