"""Runs models and tensor ops on any plugin's device, from any plugin's filesystem."""

from plugbay._events import FallbackWarning, PlacementWarning
from plugbay._native import __version__
from plugbay._reports import DeviceInfo, OptionInfo, PluginInfo
from plugbay._runtime import Runtime, default_runtime, devices, load_plugin, plugins

__all__ = [
    "DeviceInfo",
    "FallbackWarning",
    "OptionInfo",
    "PlacementWarning",
    "PluginInfo",
    "Runtime",
    "__version__",
    "default_runtime",
    "devices",
    "load_plugin",
    "plugins",
]
