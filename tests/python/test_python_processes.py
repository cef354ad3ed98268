"""The Python package in a whole program: threads, Ctrl-C, forks and exit."""

import contextlib
import signal
import subprocess

import numpy as np
import pytest

from command import HANG, built
from onnx_models import model, node, parse, save

QUEUE = f"""
import plugbay as pb
runtime = pb.Runtime(plugins=[{str(built("libplugbay_fixture_queue.so"))!r}],
                     options={{"queue.kernels": "all", "queue.delay_us": 2000}})
queue = runtime.device("queue")
"""
COUNTING = """
g (int64 n) => (y) <float x = {0}, float one = {1}> {
    y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (c, next) { next = Add(s, one) }>
}"""


@pytest.fixture
def counting(tmp_path):
    """A model that runs for as long as it is told to."""
    return save(parse(COUNTING), tmp_path / "counting.onnx")


@pytest.fixture
def remote(python, gcs, gcs_double):
    """`python` on the double of Cloud Storage, whose `m.onnx` keeps its weight in `w.bin`."""
    built_model = model([node("MatMul", "x w", "y")], {"x": (np.float32, [1, 512])}, ["y"])
    weight = built_model.graph.initializer.add(name="w", dims=[512, 1024], data_type=1)
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    gcs.put("m.onnx", built_model.SerializeToString())
    gcs.put("w.bin", np.full((512, 1024), 0.5, np.float32).tobytes())
    return python.using(gcs.variables(gcs_double.url), BUCKET=gcs.uri)


@contextlib.contextmanager
def started(python, code):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [python.executable, "-uc", code]
    options = {"cwd": python.folder, "env": python.environment(), "text": True}
    with subprocess.Popen(command, **options, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_an_endless_run_and_other_threads_work_meanwhile(python, counting):
    code = """
import os, signal, sys, threading, time, plugbay as pb
model = pb.load("counting.onnx")
model.run(1)
def interrupt(main=threading.get_ident()):
    while sys._current_frames()[main].f_code.co_name != "run":
        time.sleep(0.01)
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)
for _ in range(2):
    threading.Thread(target=interrupt).start()
    try:
        model.run(2**62)
    except KeyboardInterrupt:
        print("stopped", model.run(3)["y"])
"""
    assert python("-c", code).stdout == "stopped 3.0\n" * 2


def test_a_programs_own_handler_leaves_the_run_to_finish(python, counting):
    code = """
import os, signal, threading, plugbay as pb
model, heard = pb.load("counting.onnx"), []
signal.signal(signal.SIGINT, lambda *_: heard.append(1))
done = threading.Event()
def pester():
    while not done.wait(0.002):
        os.kill(os.getpid(), signal.SIGINT)
thread = threading.Thread(target=pester)
thread.start()
while len(heard) < 5:
    assert model.run(20000)["y"] == 20000
done.set()
thread.join()
"""
    python("-c", code)


STALLS = {
    "loading": ("m.onnx", "", "pb.load(uri)"),
    "the first run's download": ("w.bin", "model = pb.load(uri)", "model.run([[1] * 512])"),
    "saving": ("upload", "model = pb.load(uri)", "model.save(uri + '.new')"),
    "a checkpoint": ("upload", "", "pb.save_checkpoint(uri + '.new', {'x': [1.0]})"),
}


@pytest.mark.parametrize(("matching", "before", "work"), STALLS.values(), ids=STALLS)
def test_ctrl_c_stops_a_stalled_transfer_which_can_be_tried_again(
    remote, gcs, gcs_double, matching, before, work
):
    code = f"""
import os, plugbay as pb
uri = os.environ["BUCKET"] + "/m.onnx"
{before}
input("ready\\n")
try:
    {work}
except KeyboardInterrupt:
    input("stopped\\n")
{work}
"""
    with started(remote, code) as process:
        assert process.stdout.readline() == "ready\n"
        gcs_double.forget()
        gcs_double.fail(matching, "hold", times=None)
        print(file=process.stdin, flush=True)
        gcs_double.wait_for(matching)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "stopped\n"
        assert gcs.keys() == ["m.onnx", "w.bin"]
        gcs_double.heal()
        assert (process.communicate("\n", HANG)[1], process.returncode) == ("", 0)


def test_forked_workers_read_remote_files_and_run_models_after_their_parent(remote, gcs_double):
    code = f"""{QUEUE}
import multiprocessing, os
bucket, x = os.environ["BUCKET"], [[1] * 512]
pb.save_checkpoint(bucket + "/c.safetensors", {{"step": 7}})
models = [pb.load(bucket + "/m.onnx"), pb.load(bucket + "/m.onnx", queue)]
not_yet_run, tensor, files = pb.load(bucket + "/m.onnx"), pb.tensor([1, 2]), pb.Files()

def work(*sent):
    step = pb.load_checkpoint(bucket + "/c.safetensors")["step"]
    assert files.read(bucket + "/w.bin") == b"\\0\\0\\0?" * (512 * 1024)
    every = [*models, *sent, pb.load(bucket + "/m.onnx")]
    return (tensor * step).tolist(), {{float(model.run(x)["y"][0, -1]) for model in every}}

def inherited_and_sent(sent):
    return work(not_yet_run, sent)

print(work())
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(inherited_and_sent, models), sep="\\n")
print(work(not_yet_run))
"""
    assert remote("-c", code).stdout == "([7, 14], {256.0})\n" * 4


def test_a_forked_worker_downloads_nothing_for_a_model_that_ran_on_the_cpu(remote, gcs_double):
    code = """
import os, plugbay as pb
model = pb.load(os.environ["BUCKET"] + "/m.onnx")
model.run([[1] * 512])
input("ready\\n")
if not os.fork():
    print(model.run([[2] * 512])["y"][0, 0])
else:
    os.wait()
"""
    with started(remote, code) as process:
        assert process.stdout.readline() == "ready\n"
        gcs_double.forget()
        assert process.communicate("\n", HANG) == ("512.0\n", "")
    assert gcs_double.log() == []


def test_a_devices_tensor_says_that_it_did_not_survive_a_fork(python):
    code = f"""{QUEUE}
import multiprocessing
x = pb.ones(2, device=queue)
def read():
    return x.tolist()
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.apply(read)
    except RuntimeError as error:
        print(error, read())
"""
    assert "before the process forked; open it again in the child [1.0, 1.0]" in (
        python("-c", code).stdout
    )


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_the_interpreter_exits_cleanly_with_live_objects_and_busy_threads(python, counting, ending):
    code = f"""{QUEUE}
import threading, time
import numpy as np
model = pb.load("counting.onnx")
logged = pb.parallel([pb.Inspector(log=len).wrap(queue), runtime.device("queue:1")])
def spin(x):
    while True:
        with pb.Tape(x) as tape:
            y = pb.custom_gradient(lambda _, __, gradients: gradients)(lambda x: x + x)(x)
        tape.gradient(y, x)
works = [(model.run, 2**62), (spin, pb.ones(5000)), (spin, pb.ones(2, device=logged))]
for work, argument in works:
    threading.Thread(target=work, args=[argument], daemon=True).start()
queued = pb.tensor(np.ones(9), "float32", queue).exp().exp()
view, tape = np.asarray(pb.tensor([1, 2])), pb.Tape(queued).__enter__()
queued = queued + queued
time.sleep(0.1)
{ending}
"""
    for _ in range(3):
        assert python("-c", code).stderr == ""


def test_threads_that_wake_in_python_under_the_runtime_do_not_abort_the_exit(python):
    code = """
import threading, time, plugbay as pb
arrived = threading.Semaphore(0)
def linger(*_, **__):
    arrived.release()
    while True:
        time.sleep(0.001)
class Data:
    __array__ = __fspath__ = linger
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)
files, x, time.slow = pb.Files(), pb.ones(2), SlowExit()
files.write("f", b"data")
works = [
    lambda: x + Data(),
    lambda: files.read(Data()),
    lambda: pb.trace(linger, {"x": x}),
    lambda: files.copy("f", "g", progress=linger),
    lambda: x.to(pb.Inspector(log=linger).wrap("cpu")).exp(),
]
for work in works:
    threading.Thread(target=work, daemon=True).start()
    arrived.acquire()
"""
    assert python("-c", code).stderr == ""
