"""The Python package shares tensors with NumPy by DLPack, and with itself on the CUDA doubles."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plugbay as pb
import staging
from command import Plugbay


class Legacy:
    """A producer, or the view of one that a consumer has, from before DLPack had versions."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


def grid():
    return np.arange(24, dtype=np.float32).reshape(4, 6).copy()


LAYOUTS = {
    "dense": lambda a: a,
    "offset": lambda a: a[1:, 2:],
    "negative strides": lambda a: a[::-1, ::-2],
    "column-major": lambda a: a.T,
    "zero strides": lambda a: np.lib.stride_tricks.as_strided(a, (3, 6), (0, 4)),
    "no dimensions": lambda a: a[2, 3, ...],
}


@pytest.mark.parametrize("wrap", [lambda it: it, Legacy], ids=["versioned", "legacy"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_shared_both_ways_and_released_once(layout, wrap):
    base, released = grid(), []
    weakref.finalize(base, released.append, "base")
    array = layout(base)
    tensor = pb.from_dlpack(wrap(array))
    assert_array_equal((tensor + 1).numpy(), layout(grid()) + 1, strict=True)
    back = np.from_dlpack(wrap(tensor))
    assert back.__array_interface__["data"][0] == array.__array_interface__["data"][0]
    assert (back.strides, back.flags.writeable) == (array.strides, False)
    del base, array, tensor
    assert released == []
    assert_array_equal(back, layout(grid()))
    del back
    assert released == ["base"]


@pytest.mark.parametrize("code", "?bhilBHILefd")
def test_every_dtype_crosses_even_when_empty(code):
    for array in (np.arange(3).astype(code), np.zeros((2, 0, 3), code)):
        assert_array_equal(np.from_dlpack(pb.from_dlpack(array)), array, strict=True)


def test_data_that_numpy_cannot_take_comes_in_by_dlpack():
    class Foreign(Legacy):
        """As PyTorch's tensors are in bfloat16."""

        def __array__(self, *_, **__):
            raise TypeError("unsupported")

    tensor = pb.tensor(Foreign(pb.tensor([1.5, 2], "bfloat16")))
    assert (str(tensor.dtype), tensor.tolist()) == ("bfloat16", [1.5, 2])


def test_a_read_only_import_is_never_an_output():
    array = grid()
    array.flags.writeable = False
    function = pb.trace(lambda x: (x + 1).relu() * 2, {"x": array})
    assert_array_equal(function(pb.from_dlpack(array)), (grid() + 1) * 2)
    assert_array_equal(array, grid())


def test_copies_are_made_when_asked_for_or_needed_and_refused_when_forbidden(queue_runtime):
    array, queue = grid(), queue_runtime().device("queue")
    misaligned = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1)
    copied, moved = pb.from_dlpack(array, copy=True), pb.from_dlpack(array, device=queue)
    array[:] = -1
    np.from_dlpack(copied, copy=True)[:] = -2
    for tensor in (copied, moved, pb.from_dlpack(misaligned).reshape(4, 6)):
        assert_array_equal(np.from_dlpack(tensor, device="cpu"), grid())
    for refused in (
        lambda: pb.from_dlpack(misaligned, copy=False),
        lambda: pb.from_dlpack(array, device=queue, copy=False),
        lambda: pb.from_dlpack(np.zeros(2, complex)),
        lambda: np.from_dlpack(moved),
        lambda: np.from_dlpack(moved, device="cpu", copy=False),
    ):
        with pytest.raises(BufferError):
            refused()
    with pytest.raises(TypeError, match=r"plugbay\.tensor"):
        pb.from_dlpack([1, 2])


def test_a_capsule_is_released_if_unused_and_used_only_once():
    class Repeating:
        __dlpack_device__ = grid().__dlpack_device__

        def __dlpack__(self, capsule=grid().__dlpack__(), **_):  # noqa: B008
            return capsule

    array = grid()
    alive = weakref.ref(array)
    capsules = [pb.from_dlpack(array).__dlpack__(max_version=it) for it in (None, (1, 0))]
    del array
    assert alive() is not None and "versioned" in repr(capsules[1])
    del capsules
    assert alive() is None
    assert_array_equal(pb.from_dlpack(Repeating()), grid())
    with pytest.raises(ValueError, match="still unused"):
        pb.from_dlpack(Repeating())


@pytest.fixture
def slow_device(queue_runtime):
    """It works on the host's memory in place, long after it is asked to."""
    return queue_runtime(host_memory=True, delay_us=20_000).device("queue")


def test_a_consumer_waits_for_queued_work(slow_device):
    x = pb.tensor(grid(), device=slow_device)
    assert_array_equal(np.from_dlpack(x + x + x, copy=False), 3 * grid())
    with pytest.raises(IndexError, match="Gather"):
        np.from_dlpack(x[[9]])


def test_an_import_outlives_the_queued_work_that_reads_it(slow_device):
    memory = grid()
    array = np.frombuffer(memory.data, np.float32)
    # As an allocator would, this reuses the memory as soon as it is released.
    release = weakref.finalize(array, memory.fill, np.nan)
    x = pb.from_dlpack(array, device=slow_device, copy=False)
    y = x + x
    del array, x
    assert_array_equal(y, 2 * grid().ravel())
    slow_device.synchronize()
    assert not release.alive


def test_cuda_memory_is_shared_in_the_order_of_both_streams(python, on_doubles):
    code = """
import numpy as np, plugbay as pb

class Foreign:
    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__
    def __dlpack__(self, **options):
        streams.append(options["stream"])
        return self.tensor.__dlpack__(**options)

# The default runtime lasts until the process ends. This one is dropped, so that leaks show.
def share(runtime):
    ours, other, cpu = map(runtime.device, ["cuda:1", "cuda:0", "cpu"])
    x = pb.tensor([1.0, 2.0], device=ours.new_stream())
    assert x.__dlpack_device__() == (2, 1)
    shared = pb.from_dlpack(Foreign(x + x), device=ours, copy=False)
    copied = pb.from_dlpack(Foreign(x * 3), device=cpu)
    print(shared.device, (shared + 1).tolist(), copied.tolist())
    function = pb.trace(abs, {"x": x}, device=other)
    print(function.run(Foreign(-x))["output"], np.from_dlpack(x - 1, device="cpu"))

streams = []
share(pb.Runtime())
assert len(set(streams)) == 1 and streams[0] > 2
"""
    variables = {**on_doubles.variables, "PYTHONPATH": str(staging.FOLDER)}
    shown = Plugbay(python.executable, python.folder, variables)("-c", code).stdout
    assert shown == "cuda:1 [3.0, 5.0] [3.0, 6.0]\n[1. 2.] [0. 1.]\n"
