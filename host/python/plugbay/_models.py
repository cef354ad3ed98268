"""Models: functions that were loaded, and so can be loaded again in another process."""

from __future__ import annotations

import functools
import io
import os
import re
from typing import IO, Any

from plugbay._functions import Function, Planned, Precision, checked
from plugbay._native import LONGEST_URI, Device, Graph
from plugbay._origins import Origin
from plugbay._runtime import Location, Runtime, absolute, resolve

_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://", re.ASCII)
# Every model has one of these bytes, and hardly any path.
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")


class Model(Function):
    """A `Function` from an ONNX file or its bytes. `load` makes one.

    It keeps working in a forked child. It pickles as its device, its runtime and either its bytes,
    or its URI and a digest of what was loaded. The other process reads the file when it first needs
    to, and raises `OSError` if that or its weights have changed.
    """

    __module__ = "plugbay"
    _origin: Origin
    _runtime: Runtime
    _device_name: str

    @classmethod
    def _named(
        cls, origin: Origin, runtime: Runtime, device: str, strict: bool, precision: Precision
    ) -> Model:
        self = cls.__new__(cls)
        self._origin, self._runtime = origin, runtime
        self._device_name, self._strict, self._precision = device, strict, precision
        return self

    @property
    def uri(self) -> str | None:
        """Where it came from, unless that was bytes or an open file. A path is absolute."""
        return self._origin.uri

    def _graph(self) -> Graph:
        return self._origin.graph()

    def _here(self) -> Planned:
        if "_planned" not in self.__dict__:
            self.__dict__.setdefault("_planned", Planned(self._runtime.device(self._device_name)))
        return super()._here()

    def to(
        self,
        device: Device | str,
        *,
        strict: bool | None = None,
        precision: Precision | None = None,
    ) -> Model:
        """The same model on another device. It keeps `strict` and `precision`, unless told."""
        target = resolve(device, self._runtime if isinstance(device, str) else None)
        origin = self._origin.within(target.runtime)
        return _placed(origin, target, *self._options(strict, precision))

    def __repr__(self) -> str:
        return f"<plugbay.Model {self._origin} on {self._device_name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if "_planned" in self.__dict__:
            self._planned.device.__reduce__()  # A wrapper refuses, and says why.
        options = (self._strict, b"", self._precision)
        return _unpickle, (self._origin, self._runtime, self._device_name, *options)


@functools.lru_cache(maxsize=4)
def _unpickle(
    origin: Origin | str,
    runtime: Runtime,
    device: str,
    strict: bool,
    token: bytes = b"",
    precision: Precision = "float32",
) -> Model:
    """A worker is sent the model with each of its tasks, and must not load it for each."""
    if isinstance(origin, str):  # A pickle from release 1.0 has only a URI and a token.
        origin = Origin(runtime, origin, token)
    return Model._named(origin, runtime, device, strict, precision)


def _placed(origin: Origin, device: Device, strict: bool, precision: Precision) -> Model:
    model = Model._named(origin, device.runtime, device.name, strict, precision)
    model._planned = Planned(device)
    model._enforce()
    return model


def _from_file(runtime: Runtime, uri: Location, mmap: bool) -> Origin:
    graph, text = Graph.load(runtime, uri, mmap), os.fsdecode(uri)
    return Origin.loaded(runtime, text if _SCHEME.match(text) else absolute(text), graph, mmap)


def _from_bytes_or_file(runtime: Runtime, data: bytes, mmap: bool) -> Origin:
    try:
        return Origin.loaded(runtime, None, Graph.decode(data))
    except (OSError, ValueError, NotImplementedError) as error:
        if len(data) > LONGEST_URI:
            error.add_note(f"It is no path or URI either: those have at most {LONGEST_URI} bytes.")
            raise
        as_content = error
    try:
        return _from_file(runtime, data, mmap)
    except (OSError, ValueError):
        if _BINARY.search(data):
            raise as_content from None
        raise


def _content(source: bytearray | memoryview | IO[bytes]) -> bytes:
    """Bytes that nothing can change."""
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if not hasattr(source, "read"):
        kind = type(source).__name__
        raise TypeError(f"a model comes from a path, a URI, bytes or an open file, not a {kind}")
    content: object = None if isinstance(source, io.TextIOBase) else source.read()
    if not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError('the file does not give bytes; open it with mode "rb"')
    return bytes(content)


def load(
    uri: Location | bytearray | memoryview | IO[bytes],
    device: Device | str | None = None,
    *,
    strict: bool = False,
    precision: Precision = "float32",
    mmap: bool = False,
    runtime: Runtime | None = None,
) -> Model:
    """Reads an ONNX model from a path, from any scheme that a plugin serves, or from its bytes.

    Args:
        uri: A path or a URI; or the model itself, as bytes or as a binary file that is read to its
            end, in which case it may not name external weights. `bytes` that are no model, and are
            short enough, are a path.
        device: Where it runs, by default the CPU. What the device cannot run falls back to the
            CPU, with a `FallbackWarning`.
        strict: Makes that a `NotImplementedError`, raised here.
        precision: "float16" or "bfloat16" runs its float32 arithmetic in that type, where the
            device has kernels for it and that is safe. Inputs and outputs keep their types. If
            that changes nothing, planning gives a `RuntimeWarning`.
        mmap: Maps local files instead of copying them, so that processes share the memory. They
            must then not be rewritten in place, which changes the weights or raises `SIGBUS`.
        runtime: Whose plugins to use. By default the device's, or else the default runtime's.
    """
    precision, target = checked(precision), resolve(device, runtime)
    if isinstance(uri, str | os.PathLike):
        origin = _from_file(target.runtime, uri, mmap)
    elif isinstance(uri, bytes):
        origin = _from_bytes_or_file(target.runtime, uri, mmap)
    else:
        origin = Origin.loaded(target.runtime, None, Graph.decode(_content(uri)))
    return _placed(origin, target, strict, precision)
