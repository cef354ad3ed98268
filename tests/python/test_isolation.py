"""A plugin in a child process works as it does in this one, and its crash is only an error."""

import gc
import os
import pickle
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import out_of_tree
import store_double
from command import ROOT, built
from minilm import SENTENCES
from onnx_models import model, node, reference, save
from plugbay import Files, Runtime, load, tensor
from servers import SOON, eventually

# What the Neg kernel of tests/fixtures/c/brittle.c does with each number.
SEGFAULT, ABORT, HANG, EXIT, OVERFLOW, IN_A_THREAD, FORK, STOP, DAEMON = map(
    float, range(1001, 1010)
)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def brittle(tmp_path_factory):
    library = tmp_path_factory.mktemp("brittle") / "libbrittle.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    source = ROOT / "tests/fixtures/c/brittle.c"
    subprocess.run(
        ["gcc", *flags, f"-I{out_of_tree.API}/include", source, "-o", library], check=True
    )
    return library


@pytest.fixture
def negation(tmp_path):
    built = model([node("Neg", "x", "y")], {"x": (np.float32, ["n"])}, ["y"])
    return save(built, tmp_path / "neg.onnx")


def negated(runtime, value):
    return (-tensor([value], device=runtime.device("brittle"))).numpy()


def children():
    found = psutil.Process().children(recursive=True)
    return [it for it in found if is_alive(it) and "--plugbay-isolated-child" in it.cmdline()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (SEGFAULT, "crashed with SIGSEGV in the Neg kernel"),
        (ABORT, "crashed with SIGABRT in the Neg kernel"),
        (EXIT, "exited with status 3 in the Neg kernel"),
        (OVERFLOW, "crashed with SIGSEGV in the Neg kernel"),
        (IN_A_THREAD, "crashed with SIGSEGV in the Neg kernel"),
        (HANG, "SIGKILL after .* no progress in the Neg kernel.*brittle.isolated_timeout"),
        (STOP, "SIGKILL after .* no progress in the Neg kernel"),
    ],
)
def test_a_failure_is_an_error_and_the_device_opens_again(brittle, negation, how, words):
    options = {"brittle.isolated_timeout": 1.5} if how in (HANG, STOP) else {}
    runtime = Runtime(isolated_plugins=[brittle], options=options, discover=False)
    kept = -tensor(X, device=runtime.device("brittle"))
    with pytest.raises(RuntimeError, match=f"brittle:0 is lost: plugin brittle: .*{words}"):
        load(negation, "brittle", runtime=runtime).run([how])
    with pytest.raises(RuntimeError, match=words):
        kept.numpy()
    assert negated(runtime, 2.0) == -2
    assert load(negation, "brittle", runtime=runtime).run([3.0])["y"] == -3


def test_every_call_in_flight_gets_the_error(brittle):
    runtime = Runtime(isolated_plugins=[brittle], discover=False)
    device = runtime.device("brittle")
    -tensor([HANG], device=device)
    waiting = [-tensor(X, device=device) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(it.numpy) for it in waiting]
        max(children(), key=psutil.Process.create_time).kill()
        assert all("killed by SIGKILL" in str(read.exception()) for read in reads)


def test_a_filesystem_crashes_and_goes_on(brittle):
    options = {"brittle.content": "of every file"}
    files = Files(Runtime(isolated_plugins=[brittle], options=options, discover=False))
    with pytest.raises(ConnectionError, match=r"plugin brittle: .*SIGABRT in stat"):
        files.stat("brittle:///crash")
    assert files.read("brittle:///a") == b"of every file"


def test_each_instance_of_a_scheme_has_its_own_options(tmp_path, store):
    files = Files(Runtime(isolated_plugins=[store()], discover=False))
    kept = files.with_options("store", journal=tmp_path / "journal")
    kept.write("store:///a", b"kept")
    assert kept.read("store:///a") == b"kept" and not files.exists("store:///a")
    assert b"kept" in (tmp_path / "journal").read_bytes()


def test_a_daemon_that_the_plugin_started_does_not_hide_its_crash(python, brittle):
    script = f"""
import sys, plugbay
device = plugbay.Runtime(isolated_plugins=sys.argv[1:]).device("brittle")
try:
    [(-plugbay.tensor([it], device=device)).numpy() for it in ({DAEMON}, {ABORT})]
except RuntimeError as error:
    sys.exit(3 * ("SIGABRT" in str(error)))
"""
    # The daemon would keep a pipe open.
    assert python.attempt("-c", script, brittle, timeout=SOON, capture_output=False).returncode == 3


def test_slow_work_that_makes_progress_is_no_hang(brittle):
    options = {f"{name}.isolated_timeout": 2 for name in ("brittle", "queue")}
    options |= {"queue.kernels": "all", "queue.delay_us": 10_000}
    plugins = [brittle, built("libplugbay_fixture_queue.so")]
    runtime = Runtime(isolated_plugins=plugins, options=options, discover=False)
    total = one = tensor([1.0], device=runtime.device("queue"))
    for _ in range(400):
        total = total + one
    # One reports from another thread, and one needs 6 MiB of stack.
    assert all(Files(runtime).exists(f"brittle:///{name}") for name in ("slow", "deep"))
    assert total.numpy() == 401


def test_an_isolated_posix_follows_its_parent_and_keeps_none_of_its_files(python):
    script = """
import os, resource, select, sys, plugbay
reading, writing = os.pipe()
os.set_inheritable(writing, True)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
files = plugbay.Files(plugbay.Runtime(isolated_plugins=sys.argv[1:]))
os.close(writing)
assert select.select([reading], [], [], 0)[0]
assert files.map("large") == bytes(1 << 20)
os.umask(0o077), os.mkdir("inner"), os.chdir("inner")
files.write("private", b"old")
assert os.stat("private").st_mode & 0o777 == 0o600
os.symlink("/dev/stdin", "input")
try:
    files.copy("input", "private")
except OSError:
    print(open("private").read())
"""
    (python.folder / "large").write_bytes(bytes(1 << 20))
    assert python("-c", script, built("libplugbay_plugin_posix.so")).stdout == "old\n"


def test_a_file_is_loaded_in_one_way(brittle):
    with pytest.raises(OSError, match="already loaded in this process"):
        Runtime(plugins=[brittle]).load_plugin(brittle, isolated=True)


def test_a_crash_at_load_is_an_error(plugbay, tmp_path):
    library = store_double.build(tmp_path, "crashes-at-load")
    message = plugbay.fails("devices", "--isolated-plugin", library)
    assert library.name in message and "SIGSEGV" in message
    assert "absent.so" in plugbay.fails("devices", "--isolated-plugin", "absent.so")


@pytest.mark.parametrize(
    ("how", "number"),
    [
        (SEGFAULT, signal.SIGSEGV),
        (ABORT, signal.SIGABRT),
        (IN_A_THREAD, signal.SIGSEGV),
        (OVERFLOW, signal.SIGSEGV),
    ],
)
def test_the_command_names_what_crashed_in_it(plugbay, brittle, negation, how, number):
    np.save(plugbay.folder / "x.npy", np.float32([how]))
    arguments = ("run", negation, "--input", "x.npy", "--device", "brittle")
    done = plugbay.attempt(*arguments, "--plugin", brittle)
    # Rust turns the overflow of a stack into an abort.
    assert done.returncode == -(signal.SIGABRT if how == OVERFLOW else number)
    assert f"plugin brittle crashed with {number.name} in the Neg kernel" in done.stderr
    contained = plugbay.fails(*arguments, "--isolated-plugin", brittle)
    assert f"plugin brittle: its process crashed with {number.name} in the Neg kernel" in contained


def test_a_library_installs_no_signal_handler(python, brittle):
    script = """
import re, sys, threading, plugbay
def handled(): return re.findall("Sig(?:Cgt|Ign).*", open("/proc/self/status").read())
threading.Thread().start()  # The C library takes a signal for its first thread.
before = handled()
for way in ("plugins", "isolated_plugins"):
    device = plugbay.Runtime(**{way: sys.argv[1:]}).device("brittle")
    assert (-plugbay.tensor([2.0], device=device)).numpy() == -2
assert handled() == before
"""
    python("-c", script, brittle)


@pytest.mark.parametrize("how", [1.0, HANG, STOP])
def test_no_child_outlives_a_parent_that_is_killed(python, brittle, how):
    script = f"""
import sys, threading, plugbay
def start():  # The thread that starts a child may end before the child does.
    global device
    device = plugbay.Runtime(isolated_plugins=sys.argv[1:]).device("brittle")
thread = threading.Thread(target=start); thread.start(); thread.join()
assert (-plugbay.tensor([2.0], device=device)).numpy() == -2
-plugbay.tensor([{how}], device=device)
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": python.environment()}
    with psutil.Popen([python.executable, "-c", script, brittle], **pipes) as parent:
        assert parent.stdout.readline()
        (child,) = parent.children()
        parent.kill()
    eventually(lambda: not is_alive(child))


def test_a_child_and_its_helpers_end_with_their_runtime(brittle):
    gc.collect()
    others, runtime = children(), Runtime(isolated_plugins=[brittle], discover=False)
    assert negated(runtime, FORK) == -FORK
    own = set(children()) - set(others)
    assert len(own) == 2
    del runtime
    gc.collect()
    eventually(lambda: not any(map(is_alive, own)))


def test_nothing_that_is_dropped_waits_for_a_kernel_that_hangs(python, brittle):
    script = f"""
import sys, numpy, plugbay
options = {{"brittle.isolated_timeout": 1e6}}
runtime = plugbay.Runtime(isolated_plugins=sys.argv[1:], options=options)
x = plugbay.tensor(numpy.ones(1 << 22, "float32"), device=runtime.device("brittle"))
function = plugbay.trace(lambda x: -x, {{"x": x}}, device=x.device)
function(x), -x.to("cpu")
-plugbay.tensor([{HANG}], device=x.device)
del function, x, runtime
"""
    python("-c", script, brittle, timeout=SOON)


@pytest.mark.parametrize("wait", ["y.numpy()", "y.item()", "y.device.synchronize()"])
def test_ctrl_c_ends_a_wait_for_a_child(python, brittle, wait):
    script = f"""
import os, signal, sys, threading, plugbay
device = plugbay.Runtime(isolated_plugins=sys.argv[1:]).device("brittle")
y = -plugbay.tensor([{HANG}], device=device)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {wait}
except KeyboardInterrupt:
    os._exit(0)
sys.exit(1)
"""
    python.using(PLUGBAY_ISOLATED_TIMEOUT="1e6")("-c", script, brittle, timeout=SOON)


def test_a_fork_and_a_pickle_get_a_child_of_their_own(python, brittle):
    runtime = Runtime(discover=False)
    assert runtime.load_plugin(brittle, isolated=True) == "brittle"
    assert [it.is_isolated for it in runtime.plugins()] == [True, False, False]
    (python.folder / "sent").write_bytes(pickle.dumps(tensor(X, device=runtime.device("brittle"))))
    script = f"""
import contextlib, os, pickle, plugbay
x = pickle.load(open("sent", "rb"))
def negated(value):
    return (-plugbay.tensor([value], device=x.device.runtime.device("brittle"))).numpy()
if os.fork() == 0:
    with contextlib.suppress(RuntimeError):
        negated({ABORT})
    os._exit(int(negated(2.0)[0] != -2))
assert os.wait()[1] == 0
print((-x).numpy().sum())
"""
    assert float(python("-c", script).stdout) == -X.sum()


def test_large_tensors_cross_in_shared_memory(c_device):
    gc.collect()
    others, runtime = children(), Runtime(isolated_plugins=[c_device], discover=False)
    (child,), device = set(children()) - set(others), runtime.device("toy")
    large = np.random.default_rng(0).random(20 << 20, np.float32)
    before = child.io_counters().read_chars
    np.testing.assert_array_equal((-tensor(large, device=device)).numpy(), -large)
    assert child.io_counters().read_chars - before < large.nbytes // 100


def test_install_isolated_lasts_until_it_is_installed_without(plugbay, brittle, negation):
    def installed():
        (found,) = (it for it in plugbay.json("plugins") if it["name"] == "brittle")
        return os.path.basename(found["path"]), found["isolated"]

    plugbay("install", brittle)
    assert (
        "to run in a child process, replacing" in plugbay("install", "--isolated", brittle).stdout
    )
    assert installed() == ("libplugbay_plugin_brittle.isolated.so", True)
    np.save(plugbay.folder / "x.npy", np.float32([SEGFAULT]))
    assert "SIGSEGV" in plugbay.fails("run", negation, "--input", "x.npy", "--device", "brittle")
    plugbay("install", brittle)
    assert installed() == ("libplugbay_plugin_brittle.so", False)
    plugbay("install", "--isolated", brittle)
    assert ".isolated.so" in plugbay("uninstall", "brittle").stdout
    assert "brittle" not in plugbay("plugins").stdout


@pytest.mark.parametrize("device", ["cpu", "toy", "later"])
def test_plugins_of_release_1_0_run_unchanged(plugbay, frozen, device):
    """The model comes from one child's scheme, and has another's op."""
    plugins = [f"--isolated-plugin={library}" for library in frozen.values()]
    scaled = node("ScaledAdd", "x y", "z", domain="com.example.scaled", alpha=3.0)
    path = save(model([node("Neg", "x", "y"), scaled], {"x": X}, ["z"]), plugbay.folder / "m.onnx")
    plugbay("fs", "cp", path, "folder:///model.onnx", *plugins)
    outcome = plugbay.run("folder:///model.onnx", {"x": X}, "--device", device, *plugins)
    np.testing.assert_array_equal(outcome.outputs["z"], 2 * X, strict=True)


def test_minilm_runs_in_a_child_as_onnx_runtime_runs_it(plugbay, minilm, c_device):
    inputs = minilm.inputs(SENTENCES[:2])
    ((name, expected),) = reference(minilm.model, inputs).items()
    for device, library in {"cpu": built("libplugbay_plugin_cpu.so"), "toy": c_device}.items():
        given = ("--isolated-plugin", library, "--device", device, "--strict", "--explain")
        outcome = plugbay.run(minilm.model, inputs, *given)
        np.testing.assert_allclose(outcome.outputs[name], expected, 0, 1e-4, False, strict=True)
        assert f"Gather ({device})" in {k for it in outcome.report["nodes"] for k in it["kernels"]}


def test_cuda_runs_in_a_child_on_the_doubles(on_doubles, negation):
    given = ("--isolated-plugin", built("libplugbay_plugin_cuda.so"), "--device", "cuda:1")
    outcome = on_doubles.run(negation, {"x": X[1]}, *given, "--strict", "--repeat", 3)
    np.testing.assert_array_equal(outcome.outputs["y"], -X[1], strict=True)


def test_zip_passes_the_check_in_a_child_and_reads_through_its_parent(plugbay, tmp_path, frozen):
    library, members = (
        out_of_tree.build("zip", tmp_path),
        {"a.txt": b"hello", "d/b": os.urandom(1 << 20)},
    )
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        archive.extractall(tmp_path / "want")
    given = ("--root", "zip://t.zip!/", "--expect", "want")
    passed = out_of_tree.passed_cases(plugbay, f"--isolated-plugin={library}", *given)
    assert {"filesystem/zip/read/random-pieces", "filesystem/zip/list/names"} <= set(passed)

    both = ("--isolated-plugin", library, "--plugin", frozen["folder"], "fs")
    plugbay(*both, "cp", "t.zip", "folder:///t.zip")
    assert plugbay(*both, "cat", "zip://folder:///t.zip!/a.txt").stdout == "hello"


def test_posix_passes_the_check_in_a_child(plugbay):
    posix = built("libplugbay_plugin_posix.so")
    assert len(out_of_tree.passed_cases(plugbay, f"--isolated-plugin={posix}")) > 400


def test_a_failed_case_is_rerun_in_a_child(plugbay, tmp_path):
    library = store_double.build(tmp_path, "crashes-past-the-end")
    report = store_double.check(
        plugbay, "--isolated-plugin", library, "--case=filesystem/store/read"
    )
    failures = store_double.failures(report).values()
    assert failures and all("SIGSEGV in read" in case["happened"] for case in failures)
    assert all(f"check --isolated-plugin {library} --case" in case["rerun"] for case in failures)
