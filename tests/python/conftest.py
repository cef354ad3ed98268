"""The fixtures that the suites share, and the `--full` option."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite(
    "command", "compiler_double", "embedding", "op_checks", "store_double"
)

import cloud_servers  # noqa: E402
import compiler_double  # noqa: E402
import cuda_double  # noqa: E402
import embedding  # noqa: E402
import fault_proxy  # noqa: E402
import onnx_models  # noqa: E402
import openvino_tools  # noqa: E402
import out_of_tree  # noqa: E402
import released  # noqa: E402
import staging  # noqa: E402
import store_double  # noqa: E402
import tensorflow_tools  # noqa: E402
from cloud_buckets import AzureBucket, GcsBucket, S3Bucket  # noqa: E402
from command import ROOT, Plugbay, built  # noqa: E402
from flawed_compiler import build as build_flawed_compiler  # noqa: E402
from gcs_double import serve as serve_gcs  # noqa: E402
from minilm import REPOSITORY, fetch  # noqa: E402
from op_checks import Checker  # noqa: E402
from places import Place  # noqa: E402
from reruns import Reruns, build_deferred  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")


def pytest_configure():
    cloud_servers.isolate()
    # Tests import the package from the checkout, away from the plugins of this machine.
    sys.path.insert(0, str(staging.stage()))
    os.environ.pop("PLUGBAY_PLUGIN_PATH", None)
    os.environ["XDG_DATA_HOME"] = str(staging.FOLDER / "no-data")
    # Under `nohup` or `&` these are ignored, and the commands that tests interrupt would inherit
    # that. A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


# A file runs on one worker. These take minutes, so they start first and nothing waits for them.
LONG_FILES = {
    "test_check_devices",
    "test_check_object_store",
    "test_cuda_check",
    "test_mutated_files",
    "test_onnx_cases",
    "test_tensorflow_export",
    "test_tensorflow_import",
    "test_wheel",
}


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in LONG_FILES)
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def unavailable():
    """Ends a test that lacks a tool or a download: a skip for a user, a failure in CI."""

    def end(reason):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

    return end


@pytest.fixture
def plugbay(tmp_path):
    """The built executable, with its `.so` plugins beside it, running in `tmp_path`."""
    return Plugbay(built("plugbay"), tmp_path)


@pytest.fixture
def python(tmp_path):
    """A new interpreter that can import the package, running in `tmp_path`."""
    return Plugbay(Path(sys.executable), tmp_path, {"PYTHONPATH": str(staging.FOLDER)})


@pytest.fixture
def queue_runtime():
    """Makes a runtime of the package with `queue:0` and `queue:1`, given their options."""
    from plugbay import Runtime

    def make(**options):
        named = {f"queue.{key}": value for key, value in {"kernels": "all", **options}.items()}
        library = built("libplugbay_fixture_queue.so")
        return Runtime(plugins=[library], options=named, discover=False)

    return make


@pytest.fixture(scope="session")
def minilm(unavailable):
    try:
        return fetch()
    except Exception as error:  # The hub's client has no one base class for its failures.
        unavailable(f"{REPOSITORY} could not be downloaded from huggingface.co: {error}")


@pytest.fixture(scope="session")
def c_device(tmp_path_factory):
    """The plugin of examples/c-device, whose device is `toy:0`."""
    return out_of_tree.build("c-device", tmp_path_factory.mktemp("c-device"))


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """The plugins of plugin-api/released/1.0, by name."""
    folder = tmp_path_factory.mktemp("released")
    return {name: released.compiled(released.RELEASED, name, folder) for name in released.SOURCES}


@pytest.fixture(scope="session")
def devices(c_device):
    """The arguments that choose each of three devices.

    `queue` is asynchronous and has a few primitives, so most ops are decomposed for it. `toy` has
    almost nothing, so most fall back.
    """
    primitives = "Copy,Add,Sub,Div,Exp,Max,ReduceMax,ReduceSum,MatMul,Gather,MaxPool"
    queue = ["--plugin", built("libplugbay_fixture_queue.so"), "--option", "queue.delay_us=20"]
    return {
        "cpu": [],
        "queue": ["--device", "queue", *queue, "--option", f"queue.kernels={primitives}"],
        "toy": ["--device", "toy", "--plugin", c_device],
    }


@pytest.fixture(scope="session")
def deferred(tmp_path_factory):
    """The plugin of the double that records every kernel."""
    return build_deferred(tmp_path_factory.mktemp("deferred"))


@pytest.fixture(scope="session")
def flawed_compiler(tmp_path_factory):
    """Gives the double with planted faults, with or without streams, and with these flags."""
    folder = tmp_path_factory.mktemp("flawed-compiler")
    return lambda streams, flags=0: build_flawed_compiler(folder, streams, flags)


@pytest.fixture(scope="session")
def reruns(deferred):
    """Gives a model's outputs from first runs, warm runs and replays."""
    return Reruns.on(deferred)


@pytest.fixture
def agrees_everywhere(plugbay, devices, reruns):
    """Holds a model to `expected`, or to ONNX Runtime, on each device, and in first runs, warm runs
    and replays. Gives the cpu's routes."""

    def check(model, inputs, expected=None, tolerance=1e-5):
        path = onnx_models.save(model, plugbay.folder / "model.onnx")
        expected = expected or onnx_models.reference(model, inputs)
        runs = {
            device: plugbay.run(path, inputs, "--explain", "--repeat", 1, *args)
            for device, args in devices.items()
        }
        results = [(f"on {device}", run.outputs) for device, run in runs.items()]
        with warnings.catch_warnings(action="ignore"):
            results += reruns(model, inputs)
        for where, outputs in results:
            assert outputs.keys() == expected.keys()
            for name, want in expected.items():
                options = {"strict": True, "err_msg": f"{name} {where}"}
                np.testing.assert_allclose(outputs[name], want, tolerance, tolerance, **options)
        return [(node["op"], node["route"]) for node in runs["cpu"].report["nodes"]]

    return check


@pytest.fixture
def takes_whole(deferred):
    """Holds a model of one op to `expected`, or to ONNX Runtime, with no fallback: on a device that
    has only that kernel and those `beside` it, and on one that has all of the cpu's but that."""

    def check(op, model, inputs, expected=None, tolerance=1e-5, beside=""):
        import plugbay

        expected = expected or onnx_models.reference(model, inputs)
        for which, ops in [("only", f"{op},{beside}"), ("without", op)]:
            options = {"cpu": str(built("libplugbay_plugin_cpu.so")), which: ops}
            options = {f"deferred.{key}": value for key, value in options.items()}
            runtime = plugbay.Runtime(plugins=[deferred], options=options, discover=False)
            content = model.SerializeToString()
            outputs = plugbay.load(content, "deferred", runtime=runtime, strict=True).run(inputs)
            for name, want in expected.items():
                words = {"strict": True, "err_msg": f"{name}, {which} {op}"}
                np.testing.assert_allclose(outputs[name], want, tolerance, tolerance, **words)

    return check


@pytest.fixture(scope="session")
def compiler_library(tmp_path_factory):
    """The plugin of the compiler's double."""
    return compiler_double.build(tmp_path_factory.mktemp("compiler"))


@pytest.fixture
def compiler(compiler_library, tmp_path, monkeypatch):
    """Makes doubles of a compiler, with a cache in `tmp_path`. The test fails if the host breaks
    one of the extension's rules."""
    made = []
    monkeypatch.setenv("PLUGBAY_CACHE", str(tmp_path))

    def make(library=compiler_library, **settings):
        made.append(compiler_double.Double(library, **settings))
        return made[-1]

    yield make
    assert not [complaint for double in made for complaint in double.complaints]


@pytest.fixture(scope="session")
def cuda_doubles():
    """The test doubles of NVIDIA's libraries."""
    return cuda_double.build()


@pytest.fixture
def on_doubles(plugbay, cuda_doubles, tmp_path):
    """`plugbay`, with `cuda:0` (sm_90) and `cuda:1` (sm_80) on the doubles.

    The test fails if a command breaks one of their rules or leaks, unless it takes the report.
    """
    report = tmp_path / "cuda-report"
    yield plugbay.using(cuda_doubles.variables(), CUDA_DOUBLE_REPORT=str(report))
    if report.exists():
        assert not cuda_double.complaints(cuda_double.take_report(report))


@pytest.fixture
def check(plugbay, devices):
    """Compares uses of single ops with their answers, on each of `devices`."""
    return Checker(plugbay, devices)


@pytest.fixture(scope="session")
def opencl(tmp_path_factory, unavailable):
    """The plugin of examples/opencl, if it finds a device."""
    library = out_of_tree.build("opencl", tmp_path_factory.mktemp("opencl"))
    with pytest.MonkeyPatch.context() as patch:
        # Each test has a new home folder, where PoCL would compile everything again.
        patch.setenv("POCL_CACHE_DIR", str(library.parent / "pocl"))
        devices = Plugbay(built("plugbay"), library.parent).json("devices", "--plugin", library)
        first = next(device for device in devices if device["kind"] == "opencl")
        if "error" in first:
            unavailable(first["error"])
        yield library


@pytest.fixture(scope="session")
def openvino_libraries(unavailable):
    """The folder that has OpenVINO."""
    try:
        return openvino_tools.libraries()
    except cloud_servers.Unavailable as error:
        unavailable(str(error))


@pytest.fixture
def on_openvino(plugbay, openvino_libraries, tmp_path):
    """`plugbay`, with `openvino:0` and a cache in `tmp_path`."""
    libraries, cache = str(openvino_libraries), str(tmp_path / "cache")
    return plugbay.using(PLUGBAY_OPENVINO_LIBRARIES=libraries, PLUGBAY_CACHE=cache)


@pytest.fixture(scope="session")
def openvino_device(openvino_libraries):
    return openvino_tools.device(openvino_libraries, threads=1)


@pytest.fixture
def openvino(openvino_device, monkeypatch):
    """`openvino:0` in this process, on one thread and with no cache."""
    monkeypatch.setenv("PLUGBAY_CACHE", "off")
    return openvino_device


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Builds the double of an object store, with a planted fault if one is named."""
    return functools.partial(store_double.build, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def emulator(unavailable):
    """Gives the URL of a server of `cloud_servers`, which is started once, when first asked for."""

    @functools.cache
    def url(server):
        try:
            return running.enter_context(server())
        except cloud_servers.Unavailable as error:
            unavailable(str(error))

    with contextlib.ExitStack() as running:
        yield url


@pytest.fixture
def gs(emulator):
    """An empty bucket on gcp-storage-emulator."""
    return GcsBucket(emulator(cloud_servers.gcs_emulator))


@pytest.fixture
def gcs_double():
    """A new double of Google Cloud Storage, which fails when it is told to."""
    with serve_gcs() as double:
        yield double


@pytest.fixture
def gcs(gcs_double):
    """An empty bucket on `gcs_double`, reached through its back door."""
    return GcsBucket(gcs_double.back_door)


@pytest.fixture
def s3(emulator):
    """An empty bucket on MinIO."""
    return S3Bucket(emulator(cloud_servers.minio))


@pytest.fixture
def moto(emulator):
    """An empty bucket on moto, for the S3 keys that MinIO refuses."""
    return S3Bucket(emulator(cloud_servers.moto))


@pytest.fixture
def az(emulator):
    """An empty container on Azurite."""
    return AzureBucket(emulator(cloud_servers.azurite))


@pytest.fixture(params=["gs", "s3", "az"])
def bucket(request):
    """An empty bucket of each cloud. `parametrize(..., indirect=True)` chooses among them."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["file", "gs"])
def place(request, tmp_path):
    """An empty local folder, or an empty bucket on the double of Cloud Storage."""
    if request.param != "file":
        return Place(request.getfixturevalue({"gs": "gcs"}.get(request.param, request.param)))
    (tmp_path / "place").mkdir()
    return Place(tmp_path / "place")


@pytest.fixture
def serve():
    """Starts a `fault_proxy.Server` with an answer, until the test ends."""
    with contextlib.ExitStack() as running:
        yield lambda *args: running.enter_context(fault_proxy.Server(*args))


@pytest.fixture(scope="session")
def release(tmp_path_factory, unavailable):
    """The release archive, unpacked into a folder whose name has a space."""
    if not shutil.which("pkg-config"):
        unavailable("pkg-config is not installed")
    return embedding.Release.unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def valgrind(tmp_path, unavailable):
    """Runs a program in `tmp_path`. Any memory error or definite leak makes its status 99."""
    if not shutil.which("valgrind"):
        unavailable("valgrind is not installed")
    return Plugbay(Path(shutil.which("valgrind")), tmp_path, embedding.VALGRIND)


@pytest.fixture(scope="session")
def tensorflow_installed(unavailable):
    """Installs the environment that has TensorFlow."""
    try:
        tensorflow_tools.environment()
    except cloud_servers.Unavailable as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def folder_plugin(tensorflow_installed, tmp_path_factory):
    """Builds a filesystem plugin for TensorFlow, with these definitions."""

    @functools.cache
    def build(*definitions):
        library = tmp_path_factory.mktemp("folder-plugin") / "libfolder.so"
        flags = ["-shared", "-fPIC", *(f"-D{one}" for one in definitions)]
        source = ROOT / "tests/fixtures/tensorflow/folder.cpp"
        return tensorflow_tools.compile_cpp(source, library, *flags)

    return build


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The executable that `cargo install` makes from the last commit."""
    prefix = tmp_path_factory.mktemp("installed")
    source = ["--git", ROOT.as_uri(), "plugbay-cli"]
    subprocess.run(
        ["cargo", "install", *source, "--locked", "--root", prefix], cwd=prefix, check=True
    )
    return prefix / "bin/plugbay"
