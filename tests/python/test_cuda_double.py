"""The doubles of the driver and of cuBLASLt run sound programs, and catch each planted fault."""

import contextlib
import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cuda_client import Client, Refused
from cuda_double import SOURCES

# From cuda.h.
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NO_BINARY, INVALID_HANDLE = 1, 2, 201, 209, 400
NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, MISALIGNED, LAUNCH_FAILED = 500, 600, 700, 716, 719
NON_BLOCKING = 1

X = np.arange(64, dtype="f4")


@pytest.fixture(scope="module")
def client(cuda_doubles):
    client = Client(cuda_doubles)
    client.cuInit(0)
    return client


@pytest.fixture(scope="module")
def planted(client):
    return client.cubin((SOURCES / "planted.cu").read_text())


@contextlib.contextmanager
def on_device(client, ordinal):
    context = client.make("cuDevicePrimaryCtxRetain", ordinal)
    client.cuCtxPushCurrent_v2(context)
    try:
        yield context
    finally:
        client.cuCtxPopCurrent_v2(None)
        client.cuDevicePrimaryCtxRelease_v2(ordinal)


@pytest.fixture
def cuda(client):
    """The client, with a new context of device 0 current."""
    with on_device(client, 0):
        yield client


@pytest.fixture
def kernel(cuda, planted):
    module = cuda.make("cuModuleLoadData", planted)
    return lambda name: cuda.make("cuModuleGetFunction", module, name.encode())


@pytest.fixture
def refused(capfd):
    """Expects a status, and words in the double's complaint."""

    @contextlib.contextmanager
    def expect(status, words=""):
        with pytest.raises(Refused) as caught:
            yield
        complaint = capfd.readouterr().err
        assert caught.value.status == status, complaint
        assert words in complaint

    return expect


def run(cuda, function, flaw=0, x=X, **options):
    address = cuda.upload(x)
    cuda.launch(function, address, flaw, **{"shared": 256, **options})
    return cuda.download(address, x.size)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "twice": 2 * X,
        "reverse": X[::-1].reshape(-1, 2)[:, ::-1].ravel(),
        "swap_in_warp": X.reshape(-1, 2)[:, ::-1].ravel(),
        "diverge": X + 1,
        "sum_warps": X.reshape(2, 32).sum(1).repeat(32),
        "read_lane_16": X[16::32].repeat(32),
        "copy_ahead": X[::-1],
        "vector_copy": np.r_[X[:8], X[:4], X[12:]],
    }.items(),
)
def test_a_sound_kernel_gives_the_right_answer(cuda, kernel, name, expected):
    assert_array_equal(run(cuda, kernel(name)), expected)


def test_inline_ptx_rounds_as_numpy_does(cuda, kernel):
    x = np.r_[2049, 2051, 65519, 1e-7, 2.98e-8, np.nan, np.linspace(-3, 3, 58)].astype("f4")
    assert_array_equal(run(cuda, kernel("round_to_half"), x=x), x.astype("f2"))


def test_every_thread_of_every_block_runs(cuda, kernel):
    shape = {"grid": (2, 3, 4), "block": (5, 3, 7), "x": np.zeros(2520, "f4")}
    assert_array_equal(run(cuda, kernel("number_threads"), 10, **shape), np.arange(10, 2530))


@pytest.mark.parametrize(
    ("name", "flaw", "status", "words"),
    [
        ("twice", 1, ILLEGAL_ADDRESS, "4 bytes at offset 256 are out of bounds"),
        ("reverse", 1, LAUNCH_FAILED, "a barrier is missing"),
        ("reverse", 2, LAUNCH_FAILED, "a barrier is missing"),
        ("reverse", 3, ILLEGAL_ADDRESS, "out of bounds of an array at test.cu:9"),
        ("swap_in_warp", 1, LAUNCH_FAILED, "a barrier is missing"),
        ("swap_in_warp", 2, LAUNCH_FAILED, "a barrier is missing"),
        ("diverge", 1, LAUNCH_FAILED, "40 of 64 threads reach"),
        ("diverge", 2, LAUNCH_FAILED, "divergent barrier: lines"),
        ("sum_warps", 1, LAUNCH_FAILED, "lane 16 is not in its own mask"),
        ("sum_warps", 2, LAUNCH_FAILED, "lanes of its mask that never join"),
        ("vector_copy", 1, MISALIGNED, "misaligned"),
        ("vector_copy", -4, ILLEGAL_ADDRESS, "16 bytes at offset -16"),
        ("index_in_32_bits", 1 << 26, LAUNCH_FAILED, "signed overflow"),
    ],
)
def test_a_planted_fault_is_caught_and_sticks(cuda, kernel, refused, name, flaw, status, words):
    with refused(status, words):
        run(cuda, kernel(name), flaw)
    with refused(status):
        cuda.make("cuMemAlloc_v2", 4)
    with on_device(cuda, 1):
        assert_array_equal(cuda.download(cuda.upload(X), 64), X)


def test_dynamic_shared_memory_ends_where_the_launch_says(cuda, kernel, refused):
    with refused(ILLEGAL_ADDRESS, "shared memory"):
        run(cuda, kernel("swap_in_warp"), shared=252)


def test_what_was_never_written_is_garbage(cuda, kernel):
    assert np.isnan(cuda.download(cuda.make("cuMemAlloc_v2", 40_000), 10_000)).all()
    assert np.isnan(run(cuda, kernel("read_lane_16"), 1)[:16]).all()
    for filled in (0, 1):
        tiles = run(cuda, kernel("first_block_fills"), filled, np.zeros(128, "f4"), grid=(2, 1, 1))
        assert_array_equal(tiles[::64], np.roll([1, np.nan], filled))


def test_the_host_cannot_read_device_memory(cuda, tmp_path):
    address = cuda.upload(X)
    cuda.download(address, 64)
    with (tmp_path / "copy").open("wb") as file, pytest.raises(OSError, match="Bad address"):
        os.write(file.fileno(), (ctypes.c_char * 4).from_address(address))


def test_a_kernel_cannot_read_pageable_memory(cuda, kernel, refused):
    cuda.launch(kernel("twice"), X.ctypes.data, 0)
    with refused(ILLEGAL_ADDRESS, "not device memory"):
        cuda.cuStreamSynchronize(0)


def test_memory_that_is_freed_under_a_queued_kernel_is_caught(cuda, kernel, refused):
    address = cuda.make("cuMemAlloc_v2", 256)
    cuda.launch(kernel("twice"), address, 0)
    cuda.cuMemFree_v2(address)
    with refused(INVALID_VALUE, "live allocation"):
        cuda.cuMemFree_v2(address)
    with refused(ILLEGAL_ADDRESS, "after it was freed"):
        cuda.cuStreamSynchronize(0)


@pytest.mark.parametrize("enabled", [False, True])
def test_another_devices_memory_needs_peer_access(cuda, kernel, refused, enabled):
    twice, own = kernel("twice"), cuda.make("cuDevicePrimaryCtxRetain", 0)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    with on_device(cuda, 1) as peer:
        address = cuda.upload(X)
        cuda.cuStreamSynchronize(0)
        cuda.cuCtxPushCurrent_v2(own)
        if enabled:
            cuda.cuCtxEnablePeerAccess(peer, 0)
        cuda.launch(twice, address, 0)
        with contextlib.nullcontext() if enabled else refused(ILLEGAL_ADDRESS, "peer access"):
            cuda.cuStreamSynchronize(0)
        cuda.cuCtxPopCurrent_v2(None)
        assert_array_equal(cuda.download(address, 64), 2 * X if enabled else X)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("twice", {"grid": (0, 1, 1)}),
        ("twice", {"grid": (1 << 31, 1, 1)}),
        ("twice", {"grid": (1, 65536, 1)}),
        ("twice", {"grid": (1, 1, 65536)}),
        ("twice", {"block": (33, 32, 1)}),
        ("twice", {"block": (1, 1, 65)}),
        ("number_threads", {"block": (129, 1, 1)}),
        ("reverse", {"shared": 48 * 1024 - 255}),
    ],
)
def test_a_launch_past_a_limit_is_refused(cuda, kernel, refused, name, options):
    with refused(INVALID_VALUE, name):
        cuda.launch(kernel(name), 0, 0, **options)
    run(cuda, kernel("reverse"), shared=48 * 1024 - 256)


def test_names_parameters_and_architecture_are_the_cubins(cuda, kernel, planted, refused):
    with refused(NOT_FOUND, "thrice"):
        kernel("thrice")
    buffer, size = ctypes.create_string_buffer(16), c_size_t(16)
    extra = (c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    with refused(INVALID_VALUE, "takes 12 bytes of parameters, not 16"):
        cuda.cuLaunchKernel(kernel("twice"), 1, 1, 1, 1, 1, 1, 0, 0, None, extra)
    with on_device(cuda, 1), refused(NO_BINARY, "sm_90 on sm_80"):
        cuda.make("cuModuleLoadData", planted)


def test_a_warning_from_nvrtc_is_an_error(cuda):
    cuda.cubin("__global__ void k() {}")
    with pytest.raises(Refused, match="nvrtcCompileProgram"):
        cuda.cubin("__global__ void k() { int unused; }")


def test_calls_need_the_right_current_context(cuda, kernel, refused):
    with refused(INVALID_CONTEXT, "no current context"), ThreadPoolExecutor() as thread:
        thread.submit(cuda.make, "cuMemAlloc_v2", 4).result()
    twice, stream = kernel("twice"), cuda.make("cuStreamCreate", NON_BLOCKING)
    event = cuda.make("cuEventCreate", 0)
    with on_device(cuda, 1):
        with refused(INVALID_HANDLE, "function"):
            cuda.launch(twice, 0, 0)
        with refused(INVALID_HANDLE, "stream"):
            cuda.upload(X, stream)
        with refused(INVALID_HANDLE, "event"):
            cuda.cuEventRecord(event, 0)
    cuda.cuStreamDestroy_v2(stream)
    with refused(INVALID_HANDLE, "destroyed"):
        cuda.cuStreamSynchronize(stream)


def test_memory_runs_out_and_copies_stay_in_bounds(cuda, refused):
    first = cuda.make("cuMemAlloc_v2", 5 << 30)
    with refused(OUT_OF_MEMORY):
        cuda.make("cuMemAlloc_v2", 5 << 30)
    cuda.cuMemFree_v2(first)
    cuda.make("cuMemAlloc_v2", 5 << 30)
    with refused(INVALID_VALUE, "out of bounds"):
        cuda.download(cuda.upload(X), 65)


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_sees_anothers_work_only_after_waiting_for_it(cuda, waits):
    writer, reader = (cuda.make("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    address, event = cuda.upload(X, writer), cuda.make("cuEventCreate", 0)
    cuda.cuEventRecord(event, writer)
    if waits:
        cuda.cuStreamWaitEvent(reader, event, 0)
    assert_array_equal(cuda.download(address, 64, stream=reader), X if waits else X * np.nan)


@pytest.mark.parametrize("flags", [0, NON_BLOCKING])
def test_the_default_stream_waits_only_for_blocking_streams(cuda, flags):
    address = cuda.upload(X, cuda.make("cuStreamCreate", flags))
    assert_array_equal(cuda.download(address, 64), X * np.nan if flags else X)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once(cuda, pinned):
    source = cuda.pinned(64) if pinned else np.empty(64, "f4")
    source[:] = X
    address = cuda.upload(source)
    source[:] = -1
    assert_array_equal(cuda.download(address, 64), np.full(64, -1) if pinned else X)


def test_a_download_arrives_only_when_its_event_is_done(cuda, refused):
    target, event = cuda.pinned(64), cuda.make("cuEventCreate", 0)
    cuda.cuMemcpyDtoHAsync_v2(target.ctypes.data, cuda.upload(X), 256, 0)
    cuda.cuEventRecord(event, 0)
    for _ in range(2):
        with refused(NOT_READY):
            cuda.cuEventQuery(event)
        assert np.isnan(target).all()
    cuda.cuEventQuery(event)
    assert_array_equal(target, X)


def test_an_asynchronous_copy_arrives_only_when_it_is_waited_for(cuda, kernel):
    assert np.isnan(run(cuda, kernel("copy_ahead"), 1)).all()


@pytest.mark.parametrize("flaw", [0, 1])
def test_an_early_launch_may_write_only_after_awaiting_the_last(cuda, kernel, refused, flaw):
    # A CUlaunchAttribute that allows programmatic stream serialization, and a CUlaunchConfig.
    attribute = ctypes.create_string_buffer(struct.pack("i4xi", 6, 1), 72)
    configuration = struct.pack("7IPPI", 1, 1, 1, 64, 1, 1, 0, 0, ctypes.addressof(attribute), 1)
    address = cuda.upload(X)
    values = c_size_t(address), c_int32(flaw)
    each = (c_void_p * 2)(*map(ctypes.addressof, values))
    cuda.cuLaunchKernelEx(configuration + bytes(4), kernel("start_early"), each, None)
    with refused(LAUNCH_FAILED, "before it has awaited") if flaw else contextlib.nullcontext():
        assert_array_equal(cuda.download(address, 64), 2 * X)


GLOBAL, RELAXED = 0, 2
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901


def capturing(cuda, mode=RELAXED):
    stream = cuda.make("cuStreamCreate", NON_BLOCKING)
    cuda.cuStreamBeginCapture_v2(stream, mode)
    return stream


def end_capture(cuda, stream):
    graph = c_size_t()
    cuda.cuStreamEndCapture(stream, byref(graph))
    return cuda.make("cuGraphInstantiateWithFlags", graph.value, 0)


def test_captured_work_runs_only_in_replays_and_with_the_arguments_it_had(cuda, kernel):
    twice, address, stream = kernel("twice"), cuda.upload(X), capturing(cuda)
    cuda.launch(twice, address, 0, stream=stream)
    graph = end_capture(cuda, stream)
    for factor in (1, 2, 4):
        assert_array_equal(cuda.download(address, 64), factor * X)
        cuda.cuGraphLaunch(graph, 0)


@pytest.mark.parametrize(
    ("words", "mode", "act"),
    [
        ("stream is waited for", RELAXED, lambda cuda, stream: cuda.cuStreamSynchronize(stream)),
        ("context is waited for", RELAXED, lambda cuda, _: cuda.cuCtxSynchronize()),
        ("pageable", RELAXED, lambda cuda, stream: cuda.upload(X, stream)),
        ("allocated", GLOBAL, lambda cuda, _: cuda.make("cuMemAlloc_v2", 4)),
    ],
)
def test_what_a_capture_forbids_is_refused_and_spoils_it(cuda, refused, words, mode, act):
    stream = capturing(cuda, mode)
    with refused(CAPTURE_UNSUPPORTED, words):
        act(cuda, stream)
    with refused(CAPTURE_INVALIDATED):
        end_capture(cuda, stream)


# From library_types.h and cublas_api.h.
TYPES = {"f4": 0, "f2": 2, ml_dtypes.bfloat16: 14}
COMPUTE_32F, FAST_TF32 = 68, 77
BLAS_INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 7, 13, 15

RANDOM = np.random.default_rng(0)
# Two products of 6x5 and 5x4, with the first transposed. NumPy's rows are cuBLAS's columns.
A, B, C = (RANDOM.standard_normal(shape) for shape in [(2, 6, 5), (1, 4, 5), (2, 4, 6)])
BIAS = RANDOM.standard_normal(6)


def multiply(cuda, dtype="f4", **changes):
    """A^T B + C + BIAS through cuBLASLt, with any of the arguments changed."""
    given = {"compute": COMPUTE_32F, "lda": 5, "k": 5, "b_type": TYPES[dtype], "d_stride": 24}
    given |= {"a_offset": 0, "bias_offset": 0, "workspace": 1024, "stream": 0} | changes
    handle = given.get("handle") or cuda.make("cublasLtCreate")

    def attribute(kind, descriptor, number, value):
        getattr(cuda, f"cublasLt{kind}SetAttribute")(
            descriptor, number, byref(value), ctypes.sizeof(value)
        )

    def layout(kind, rows, columns, leading, stride):
        made = cuda.make("cublasLtMatrixLayoutCreate", kind, rows, columns, leading)
        attribute("MatrixLayout", made, 5, c_int32(2))
        attribute("MatrixLayout", made, 6, c_int64(stride))
        return made

    a, b, c, bias = (cuda.upload(x.astype(dtype)) for x in (A, B, C, np.r_[BIAS, 0]))
    d = a if given.get("in_place") else cuda.upload(C.astype(dtype))
    operation = cuda.make("cublasLtMatmulDescCreate", given["compute"], TYPES["f4"])
    attribute("MatmulDesc", operation, 3, c_int32(1))
    attribute("MatmulDesc", operation, 7, c_uint32(4))
    attribute("MatmulDesc", operation, 8, c_size_t(bias))
    la = layout(TYPES[dtype], given["k"], 6, given["lda"], 30)
    lb = layout(given["b_type"], 5, 4, 5, 0)
    lc, ld = (layout(TYPES[dtype], 6, 4, 6, stride) for stride in (24, given["d_stride"]))
    preference = cuda.make("cublasLtMatmulPreferenceCreate")
    attribute("MatmulPreference", preference, 1, c_size_t(1024))
    algorithm, found = ctypes.create_string_buffer(96), c_int32()
    cuda.cublasLtMatmulAlgoGetHeuristic(
        handle, operation, la, lb, lc, ld, preference, 1, algorithm, byref(found)
    )
    attribute("MatmulDesc", operation, 8, c_size_t(bias + given["bias_offset"]))
    one, workspace = byref(c_float(1)), cuda.make("cuMemAlloc_v2", 1024)
    if given["a_offset"]:
        a = cuda.make("cuMemAlloc_v2", 1024) + given["a_offset"]
    operands = (one, a, la, b, lb, one, c, lc, d, ld)
    cuda.cublasLtMatmul(
        handle, operation, *operands, algorithm, workspace, given["workspace"], given["stream"]
    )
    return cuda.download(d, C.size, dtype).reshape(C.shape).astype("f8")


def exact(dtype, rounded=None):
    a, b = (x.astype(rounded or dtype).astype("f8") for x in (A, B))
    c, bias = (x.astype(dtype).astype("f8") for x in (C, BIAS))
    return b @ a.swapaxes(1, 2) + c + bias


@pytest.mark.parametrize("dtype", TYPES)
def test_a_product_is_numpys_rounded_before_and_after_its_bias(cuda, dtype):
    bias = BIAS.astype(dtype).astype("f8")
    rounded = (exact(dtype) - bias).astype(dtype).astype("f8")
    assert_allclose(multiply(cuda, dtype), (rounded + bias).astype(dtype).astype("f8"), 0, 1e-6)


def test_tf32_keeps_as_many_bits_as_float16(cuda):
    product = multiply(cuda, compute=FAST_TF32)
    assert_allclose(product, exact("f4", rounded="f2"), 0, 1e-6)
    assert abs(product - exact("f4")).max() > 1e-4


def test_a_product_runs_on_its_stream(cuda):
    stream = cuda.make("cuStreamCreate", NON_BLOCKING)
    assert_array_equal(multiply(cuda, stream=stream), C.astype("f4"))


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"lda": 4}, BLAS_INVALID_VALUE, "leading dimension"),
        ({"lda": 6}, BLAS_INVALID_VALUE, "out of bounds"),
        ({"lda": 1 << 31}, NOT_SUPPORTED, "does not fit an int"),
        ({"k": 4}, BLAS_INVALID_VALUE, "shapes"),
        ({"b_type": TYPES["f2"]}, NOT_SUPPORTED, "types"),
        ({"dtype": "f2", "compute": FAST_TF32}, NOT_SUPPORTED, "types"),
        ({"d_stride": 0}, BLAS_INVALID_VALUE, "overlap"),
        ({"in_place": True}, BLAS_INVALID_VALUE, "D overlaps A"),
        ({"a_offset": 16}, NOT_SUPPORTED, "A is less aligned"),
        ({"bias_offset": 4}, NOT_SUPPORTED, "bias is less aligned"),
        ({"workspace": 512}, BLAS_INVALID_VALUE, "workspace"),
    ],
)
def test_a_product_that_breaks_a_rule_is_refused(cuda, refused, changes, status, words):
    with refused(status, words):
        multiply(cuda, **changes)


def test_a_cublas_handle_belongs_to_its_context(cuda, refused):
    handle = cuda.make("cublasLtCreate")
    with on_device(cuda, 1), refused(EXECUTION_FAILED, "another context"):
        multiply(cuda, handle=handle)
