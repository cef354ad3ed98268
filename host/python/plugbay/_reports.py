"""What the runtime says of its plugins, devices and plans. Later versions may add fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from plugbay._native import escaped

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np


@dataclass(frozen=True, kw_only=True)
class OptionInfo:
    """An option that a plugin takes. The `value` of a secret is hidden."""

    description: str
    value: str | None
    is_secret: bool


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    """A plugin that a runtime found or was given.

    `status` is "loaded", "shadowed", "duplicate" or "refused", and `notes` say why. `path` is
    `None` for one that is built in, and `ops` are its custom ops. One that `is_isolated` runs in
    a child process.
    """

    name: str
    version: str
    description: str = field(repr=False)
    path: Path | None
    source: str
    status: str
    is_isolated: bool
    notes: list[str]
    device_kinds: list[str]
    schemes: list[str]
    ops: list[str]
    options: dict[str, OptionInfo] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A device that can be opened by its `name`. `total_memory` is in bytes, if it is known."""

    name: str
    plugin: str
    description: str
    total_memory: int | None


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """Bytes that tensors hold, that are kept for reuse, and that the device says are free."""

    in_use: int
    cached: int
    free: int | None


@dataclass(frozen=True, kw_only=True)
class ValueInfo:
    """What a function declares of an input or an output. `None` is what it leaves open.

    A size that may vary is a name, or `None`.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        dtype = "?" if self.dtype is None else self.dtype
        return escaped(f"{self.name}: {dtype}[{', '.join(map(str, sizes))}]")


@dataclass(frozen=True, kw_only=True)
class NodePlan:
    """How one of a function's nodes runs.

    `route` is "kernel", "fused", "decomposed", "compiled", "view", "folded", "host", "nested",
    "deferred" or "fallback", for which there is a `reason`. `depth` counts the subgraphs that it is
    inside. `precision` is the function's if that has changed the type of its kernels, or else
    "float32".
    """

    name: str
    op: str
    depth: int
    route: str
    kernels: list[str]
    reason: str | None
    precision: str = "float32"
