"""Making tensors: from data, from other libraries' tensors, and from checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plugbay import _native
from plugbay._native import Device, Tensor
from plugbay._runtime import Location, Runtime, default_runtime, resolve

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

# DLPack's types of device for the host's memory: plain, and pinned by CUDA or ROCm.
_HOST = (1, 3, 11)


def tensor(
    data: ArrayLike | Tensor, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    """A tensor with a copy of an array, a number or nested lists.

    Without `dtype`, an array keeps its own, and Python's floats are `float32`. The device is by
    default the CPU. A `Tensor` is only converted and moved, as far as these ask.
    """
    if isinstance(data, Tensor):
        data = data if device is None else data.to(device)
        return data if dtype is None else data.astype(dtype)
    from plugbay import _arrays

    array = _arrays.dense(data) if dtype is None else _arrays.converted(data, dtype)
    return resolve(device)._upload(array, is_private=True)


def full(
    shape: int | Sequence[int],
    value: float,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> Tensor:
    """A tensor whose every element is `value`, in the memory of one. `dtype` is as in `tensor`."""
    scalar = tensor(value, dtype, device)
    # In a trace, what `_full` makes is a constant, where a tensor from outside would be a weight.
    if scalar.dtype.kind in "fV":
        return scalar.device._full(shape, float(value), scalar.dtype)
    return scalar.expand(shape)


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | str | None = None
) -> Tensor:
    """A tensor of zeros."""
    return resolve(device)._full(shape, 0, dtype)


def ones(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | str | None = None
) -> Tensor:
    """A tensor of ones."""
    return resolve(device)._full(shape, 1, dtype)


def concat(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors end to end along an axis."""
    parts = list(tensors)
    if not parts:
        raise ValueError("there are no tensors to join")
    return tensor(parts[0]).apply("Concat", *parts[1:], axis=axis)


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return concat((tensor(part).unsqueeze(axis) for part in tensors), axis)


def from_dlpack(
    source: Any, /, *, device: Device | str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor over the memory of a NumPy array, a PyTorch tensor or another with `__dlpack__`.

    Do not write to that memory while the tensor, or an op on it, may still read it. Weights,
    traces and tapes take a copy, so a later write does not reach them.

    Args:
        device: Where the tensor goes. By default, where the memory is.
        copy: `True` always copies, `False` raises `BufferError` rather than copy, and `None`
            copies only if it must.
    """
    if not hasattr(source, "__dlpack_device__"):
        kind = type(source).__name__
        raise TypeError(f"a {kind} has no `__dlpack_device__`; `plugbay.tensor` copies other data")
    if isinstance(source, Tensor) and not copy and (device is None or device == source.device):
        return source
    device_type, device_id = source.__dlpack_device__()
    target = None if device is None else resolve(device)
    home = (target.runtime if target else default_runtime())._device_at(device_type, device_id)
    if target and (device_type in _HOST or target.name == home.name):
        home = target
    if target not in (None, home) and copy is False:
        raise BufferError(f"memory on {home} cannot be a tensor on {target} without a copy")
    # The producer makes this stream wait for its own work on the memory.
    handshake = {} if device_type in _HOST else {"stream": home._stream()}
    try:
        unshared = {"copy": False} if copy is False else {}
        capsule = source.__dlpack__(max_version=(1, 0), **handshake, **unshared)
    except TypeError:  # It is from before DLPack had versions.
        capsule = source.__dlpack__(**handshake)
    if target is None or target == home:
        return home._import(capsule, copy)
    return home._import(capsule, None).to(target)


def as_input(value: Any, dtype: str, device: Device, subject: str, *, copy: bool) -> Tensor:
    """A function's input or weight. A tensor, of this library or on a GPU, keeps its dtype."""
    if isinstance(value, Tensor):
        return value
    from plugbay import _arrays

    locate = getattr(value, "__dlpack_device__", None)
    if locate and locate()[0] not in _HOST:
        return from_dlpack(value, device=device, copy=copy or None)
    return device._upload(_arrays.fitted(value, dtype, copy, subject))


def save_checkpoint(
    uri: Location, tensors: Mapping[str, Tensor | ArrayLike], *, runtime: Runtime | None = None
) -> None:
    """Saves tensors as one safetensors file. A failure or a kill leaves the last one whole.

    The filesystem is that of `runtime`, or else of the first tensor's runtime.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError('`tensors` maps names to tensors, as in {"w": w}')
    own = (value.device.runtime for value in tensors.values() if isinstance(value, Tensor))
    runtime = runtime or next(own, None) or default_runtime()
    cpu = runtime.device("cpu")
    named = [
        (name, value if isinstance(value, Tensor) else tensor(value, device=cpu))
        for name, value in tensors.items()
    ]
    _native.save_checkpoint(runtime, uri, named)


def load_checkpoint(
    uri: Location,
    device: Device | str | None = None,
    *,
    mmap: bool = False,
    runtime: Runtime | None = None,
) -> dict[str, Tensor]:
    """Puts every tensor of a safetensors or `.npz` file, or of an index's shards, on a device.

    The tensors are copies. With `mmap` they are views of a local file, which must then not be
    rewritten in place.
    """
    return dict(_native.load_checkpoint(resolve(device, runtime), uri, mmap))
