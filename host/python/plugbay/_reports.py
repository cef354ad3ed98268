"""What the runtime says of its plugins, devices and plans. Later versions may add fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class OptionInfo:
    """An option that a plugin takes. The `value` of a secret is hidden."""

    description: str
    value: str | None


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    """A plugin that a runtime found or was given.

    `status` is "loaded", "shadowed", "duplicate" or "refused", and `notes` say why. `path` is
    `None` for one that is built in, and `ops` are its custom ops.
    """

    name: str
    version: str
    description: str = field(repr=False)
    path: Path | None
    source: str
    status: str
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
