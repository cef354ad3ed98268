"""Calls the doubles of the driver and of cuBLASLt directly, so that they can be tested alone."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_double import Doubles


class Refused(Exception):
    """A call gave a status that is not 0."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} gave {status}")
        self.status = status


class Client:
    """Each method that is not defined here is a C function, such as `client.cuInit(0)`."""

    def __init__(self, doubles: Doubles) -> None:
        self.driver = ctypes.CDLL(f"{doubles.driver}/libcuda.so.1")
        self.builtins = [ctypes.CDLL(str(so)) for so in doubles.nvrtc.glob("libnvrtc-builtins*")]
        self.nvrtc = ctypes.CDLL(f"{doubles.nvrtc}/libnvrtc.so.13")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.nvrtc if name.startswith("nvrtc") else self.driver, name)

        def call(*arguments: Any) -> None:
            # An integer goes in a whole register, which suits a parameter of any width.
            if status := function(*(c_size_t(a) if isinstance(a, int) else a for a in arguments)):
                raise Refused(name, status)

        return call

    def make(self, function: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives a handle or an address."""
        made = c_size_t()
        getattr(self, function)(byref(made), *arguments)
        return made.value

    def cubin(self, source: str, architecture: int = 90) -> bytes:
        program = self.make("nvrtcCreateProgram", source.encode(), b"test.cu", 0, None, None)
        options = (c_char_p * 1)(f"--gpu-architecture=sm_{architecture}".encode())
        self.nvrtcCompileProgram(program, 1, options)
        size = c_size_t()
        self.nvrtcGetCUBINSize(program, byref(size))
        image = ctypes.create_string_buffer(size.value)
        self.nvrtcGetCUBIN(program, image)
        self.nvrtcDestroyProgram(byref(c_size_t(program)))
        return image.raw

    def pinned(self, count: int) -> NDArray[np.float32]:
        address = self.make("cuMemHostAlloc", 4 * count, 0)
        return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))

    def upload(self, array: NDArray[Any], stream: int = 0) -> int:
        address = self.make("cuMemAlloc_v2", array.nbytes)
        self.cuMemcpyHtoDAsync_v2(address, array.ctypes.data, array.nbytes, stream)
        return address

    def download(self, address: int, count: int, dtype: Any = "f4", stream: int = 0) -> Any:
        array = np.zeros(count, dtype)
        self.cuMemcpyDtoHAsync_v2(array.ctypes.data, address, array.nbytes, stream)
        self.cuStreamSynchronize(stream)
        return array

    def launch(
        self,
        function: int,
        address: int,
        number: int,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (64, 1, 1),
        shared: int = 0,
        stream: int = 0,
    ) -> None:
        """Launches a kernel that takes a pointer and an int."""
        values = c_size_t(address), c_int(number)
        each = (c_void_p * 2)(*map(ctypes.addressof, values))
        self.cuLaunchKernel(function, *grid, *block, shared, stream, each, None)
