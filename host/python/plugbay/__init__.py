"""Runs models and tensor ops on any plugin's device, from any plugin's filesystem.

model = plugbay.load("gs://bucket/model.onnx", device="cuda:0")
outputs = model.run(images=images)
"""

from plugbay._events import FallbackWarning, PlacementWarning
from plugbay._file_objects import FileReader, FileWriter
from plugbay._files import Entry, Files, Progress
from plugbay._functions import Function, trace
from plugbay._gradients import Tape, custom_gradient
from plugbay._models import Model, load
from plugbay._native import Device, Inspector, Tensor, __version__, placement, synchronous
from plugbay._reports import DeviceInfo, MemoryUse, NodePlan, OptionInfo, PluginInfo, ValueInfo
from plugbay._runtime import (
    Runtime,
    default_runtime,
    device,
    devices,
    load_plugin,
    parallel,
    plugins,
)
from plugbay._tensors import (
    concat,
    from_dlpack,
    full,
    load_checkpoint,
    ones,
    save_checkpoint,
    stack,
    tensor,
    zeros,
)

__all__ = [
    "Device",
    "DeviceInfo",
    "Entry",
    "FallbackWarning",
    "FileReader",
    "FileWriter",
    "Files",
    "Function",
    "Inspector",
    "MemoryUse",
    "Model",
    "NodePlan",
    "OptionInfo",
    "PlacementWarning",
    "PluginInfo",
    "Progress",
    "Runtime",
    "Tape",
    "Tensor",
    "ValueInfo",
    "__version__",
    "concat",
    "custom_gradient",
    "default_runtime",
    "device",
    "devices",
    "from_dlpack",
    "full",
    "load",
    "load_checkpoint",
    "load_plugin",
    "ones",
    "parallel",
    "placement",
    "plugins",
    "save_checkpoint",
    "stack",
    "synchronous",
    "tensor",
    "trace",
    "zeros",
]
