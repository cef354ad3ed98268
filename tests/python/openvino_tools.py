"""Installs OpenVINO's libraries under `.tools/`, and calls its C API without Plugbay.

Only the libraries and the headers are taken from the wheel. Its Python module sends telemetry.
"""

import ctypes
import functools
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from cloud_servers import Unavailable
from command import TOOLS, built

VERSION = "2026.5.1"

# By `ov_element_type_e`.
DTYPES = {1: "bool", 3: "float16", 4: "float32", 5: "float64", 7: "int8", 9: "int32"}
DTYPES |= {10: "int64", 16: "uint8"}


def libraries() -> Path:
    """The folder that has `libopenvino_c`. The headers are in `../include`."""
    package = TOOLS / f"openvino-{VERSION}"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(TOOLS / "openvino.lock"):
        if not package.exists():
            with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
                download = ["download", "--no-deps", "--only-binary=:all:", "--dest", folder]
                command = [sys.executable, "-m", "pip", *download, f"openvino=={VERSION}"]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if done.returncode:
                    raise Unavailable(f"OpenVINO could not be installed: {done.stderr[-2000:]}")
                with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                    wanted = ("openvino/libs/", "openvino/include/openvino/c/")
                    wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(wanted)])
                Path(folder, "openvino").rename(package)
    return package / "libs"


def device(folder: Path, threads: int) -> Any:
    """`openvino:0`, in a new runtime of the Python package."""
    import plugbay

    plugins, options = [built("libplugbay_plugin_openvino.so")], {"openvino.libraries": str(folder)}
    runtime = plugbay.Runtime(plugins=plugins, options=options, threads=threads, discover=False)
    return runtime.device("openvino:0")


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int64), ("dims", POINTER(c_int64)))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(next(libraries().glob("libopenvino_c.so*"))))
    library.ov_get_last_err_msg.restype = c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if _library()[function](*arguments):
        raise RuntimeError(_library().ov_get_last_err_msg().decode())


def _make(function: str, *arguments: object) -> c_void_p:
    """Calls a function whose last argument receives a handle."""
    handle = c_void_p()
    _call(function, *arguments, byref(handle))
    return handle


class Session:
    """A whole file, compiled for the CPU with these properties and OpenVINO's other defaults."""

    def __init__(self, path: Path, properties: Mapping[str, object]) -> None:
        self.core, self.compiled = _make("ov_core_create"), c_void_p()
        for key, value in properties.items():
            _call("ov_core_set_property", self.core, b"CPU", key.encode(), str(value).encode())
        model = _make("ov_core_read_model", self.core, bytes(path), None)
        _call("ov_core_compile_model", self.core, model, b"CPU", c_size_t(0), byref(self.compiled))
        _library().ov_model_free(model)
        self.request = _make("ov_compiled_model_create_infer_request", self.compiled)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Runs it on contiguous arrays, and leaves the outputs in OpenVINO's memory."""
        for name, array in inputs.items():
            code = next(code for code, dtype in DTYPES.items() if array.dtype == dtype)
            shape = Shape(array.ndim, (c_int64 * array.ndim)(*array.shape))
            address = c_void_p(array.ctypes.data)
            tensor = _make("ov_tensor_create_from_host_ptr", code, shape, address)
            _call("ov_infer_request_set_tensor", self.request, name.encode(), tensor)
            _library().ov_tensor_free(tensor)
        _call("ov_infer_request_infer", self.request)

    def outputs(self, names: Sequence[str]) -> list[NDArray[Any]]:
        """Copies of the last run's outputs."""
        arrays = []
        for name in names:
            tensor = _make("ov_infer_request_get_tensor", self.request, name.encode())
            shape, code = Shape(), c_int()
            _call("ov_tensor_get_shape", tensor, byref(shape))
            _call("ov_tensor_get_element_type", tensor, byref(code))
            array = np.empty(shape.dims[: shape.rank], DTYPES[code.value])
            if array.size:
                ctypes.memmove(array.ctypes.data, _make("ov_tensor_data", tensor), array.nbytes)
            _library().ov_shape_free(byref(shape))
            _library().ov_tensor_free(tensor)
            arrays.append(array)
        return arrays

    def close(self) -> None:
        _library().ov_infer_request_free(self.request)
        _library().ov_compiled_model_free(self.compiled)
        _library().ov_core_free(self.core)
