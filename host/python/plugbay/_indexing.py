"""`tensor[key]`, with NumPy's meaning. Integers and slices give views, and arrays gather."""

import operator
from typing import Any

import numpy as np

from plugbay import _arrays
from plugbay._native import Tensor
from plugbay._sizes import check_known, spelled

_FAR = 2**63 - 1


def index(tensor: Tensor, key: Any) -> Tensor:
    """`Tensor.__getitem__`."""
    items = [_checked(item, tensor) for item in (key if isinstance(key, tuple) else (key,))]
    picks = [at for at, item in enumerate(items) if isinstance(item, int | Tensor)]
    shape = spelled(tensor.shape)
    items, sizes = _one_per_axis(items, shape), iter(shape)
    sized = [(item, 1 if item is None else next(sizes)) for item in items]
    # Beside an array an integer counts as one. So it does where only a run can check it.
    gathers = any(isinstance(item, Tensor) for item in items)
    if not gathers and any(isinstance(item, int) and size < 0 for item, size in sized):
        gathers, picks = True, [0]
    if gathers:
        upload = tensor.device._upload
        sized = [(upload(np.array(it)) if isinstance(it, int) else it, n) for it, n in sized]

    tensor = _sliced(tensor, [pair for pair in sized if pair[0] is not None])
    kept = [item for item, _ in sized if not isinstance(item, int)]
    if added := [axis for axis, item in enumerate(kept) if item is None]:
        tensor = tensor._with_ints("Unsqueeze", added)
    indices = {axis: item for axis, item in enumerate(kept) if isinstance(item, Tensor)}
    return _gathered(tensor, indices, picks[-1] - picks[0] < len(picks)) if indices else tensor


def _checked(item: Any, tensor: Tensor) -> Any:
    """An integer, a slice, `None`, `...`, or a tensor of integers or bools."""
    check_known(*((item.start, item.stop, item.step) if isinstance(item, slice) else (item,)))
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list | tuple | range | np.ndarray):
        array = _arrays.dense(item)
        is_untyped = not array.size and not isinstance(item, np.ndarray)
        item = tensor.device._upload(array.astype(np.int64) if is_untyped else array)
    if isinstance(item, Tensor) and item.dtype.kind in "iu":
        return item.astype("int64")
    if isinstance(item, Tensor) and item.dtype.kind == "b" and item.ndim:
        return item
    kind = f"{item.dtype}{list(item.shape)}" if isinstance(item, Tensor) else type(item).__name__
    raise IndexError(
        f"an index is an integer, a slice, None, ... or an array of integers or bools, not {kind}"
    )


def _one_per_axis(items: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """Spells out `...` and the axes left over, and turns each mask into its coordinates."""

    def is_mask(item: Any) -> bool:
        return isinstance(item, Tensor) and item.dtype.kind == "b"

    used = sum(it.ndim if is_mask(it) else it is not None and it is not ... for it in items)
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for a tensor of shape {shape}")
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can have only one ...")
    each: list[Any] = []
    for item in items if ellipses else [*items, ...]:
        if item is ...:
            each += [slice(None)] * (len(shape) - used)
        elif is_mask(item):
            axis = sum(earlier is not None for earlier in each)
            covered = shape[axis : axis + item.ndim]
            pairs = zip(spelled(item.shape), covered, strict=True)
            if any(a != b and min(a, b) >= 0 for a, b in pairs):
                raise IndexError(f"a mask of shape {item.shape} does not fit the axes {covered}")
            each.extend(item.apply("NonZero"))
        else:
            each.append(item)
    return each


def _sliced(tensor: Tensor, sized: list[tuple[Any, int]]) -> Tensor:
    """Applies the slices and the integers, each of which comes with the size of its axis."""
    cuts, dropped = [], []
    for axis, (item, size) in enumerate(sized):
        if isinstance(item, int):
            if not -size <= item < size:
                raise IndexError(f"index {item} is out of range for axis {axis}, of size {size}")
            cuts.append((item % size, item % size + 1, axis, 1))
            dropped.append(axis)
        elif isinstance(item, slice) and not (item.start is item.stop is item.step is None):
            start, stop, step = _bounds(item, size)
            cuts.append((start, stop, axis, step))
    if cuts:
        tensor = tensor._with_ints("Slice", *zip(*cuts, strict=True))
    return tensor._with_ints("Squeeze", dropped) if dropped else tensor


def _bounds(item: slice, size: int) -> tuple[int, int, int]:
    """A slice as ONNX spells it."""
    if size >= 0:
        span = range(*item.indices(size))
        if len(span) < 2:
            return (span[0], span[0] + 1, 1) if span else (0, 0, 1)
        return span.start, span.stop if span.stop >= 0 else -_FAR, span.step
    step = item.indices(0)[2]
    ends = (0, _FAR) if step > 0 else (_FAR, -_FAR)
    start, stop = (
        end if bound is None else max(-_FAR, min(operator.index(bound), _FAR))
        for bound, end in zip((item.start, item.stop), ends, strict=True)
    )
    return start, stop, step


def _gathered(tensor: Tensor, indices: dict[int, Tensor], adjoin: bool) -> Tensor:
    """The indices' common shape takes their place if they adjoin, and otherwise goes first."""
    first, *rest = indices
    if not rest:
        return tensor.apply("Gather", indices[first], axis=first)
    zeros = sum((indices[axis] * 0 for axis in rest), indices[first] * 0)
    head, *tail = ((each + zeros).unsqueeze(-1) for each in indices.values())
    others = [axis for axis in range(tensor.ndim) if axis not in indices]
    result = tensor.permute(*indices, *others).apply(
        "GatherND", head.apply("Concat", *tail, axis=-1)
    )
    if not adjoin or not first:
        return result
    rank = zeros.ndim
    return result.permute(
        *range(rank, rank + first), *range(rank), *range(rank + first, result.ndim)
    )
