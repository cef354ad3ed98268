"""What was loaded never changes, whatever becomes of its file, and no weight is resident twice."""

import itertools
import json
import os
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import plugbay as pb
from command import built
from onnx_models import model, node, save

SIDE = 256
X = np.random.default_rng(0).standard_normal((2, SIDE), np.float32)


def weights(seed):
    """One that a kernel repacks, one that is used in place, and a small one."""
    shapes = {"packed": (SIDE, SIDE), "table": (SIDE, SIDE), "bias": (SIDE,)}
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def expected(w):
    return X.astype(np.float64) @ w["packed"] + w["table"][:2] + w["bias"]


def write_model(path, w, external):
    """Writes over the files in place, as `onnx.save` and `cp` do."""
    nodes = [
        node("MatMul", "x packed", "product"),
        node("Gather", "table rows", "picked"),
        node("Sum", "product picked bias", "y"),
    ]
    proto = model(nodes, {"x": X, "rows": (np.int64, [2])}, {"y": X}, w)
    if external:
        stage = path.parent / "stage"
        stage.mkdir()
        onnx.save(proto, stage / path.name, save_as_external_data=True, location="w.bin")
        for file in stage.iterdir():
            shutil.copyfile(file, path.parent / file.name)
        shutil.rmtree(stage)
    else:
        onnx.save(proto, path)


def truncate(path, _external):
    for file in path.parent.iterdir():
        os.truncate(file, 0)


def overwrite(path, external):
    write_model(path, weights(2), external)


@pytest.mark.parametrize("harm", [truncate, overwrite])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_keeps_its_weights_for_every_use(tmp_path, queue_runtime, harm, external, has_run):
    path, w, runtime = tmp_path / "m.onnx", weights(1), queue_runtime()
    write_model(path, w, external)
    loaded, inputs = pb.load(path, runtime=runtime), {"x": X, "rows": np.arange(2)}
    if has_run:
        loaded.run(inputs)
    harm(path, external)
    for placed in (loaded, loaded.to("queue:0")):
        assert_allclose(placed.run(inputs)["y"], expected(w), atol=1e-4)
    loaded.save(path)
    saved = {it.name: numpy_helper.to_array(it) for it in onnx.load(path).graph.initializer}
    for name, array in w.items():
        assert_array_equal(loaded.weights()[name].numpy(), array)
        assert_array_equal(saved[name], array)


@pytest.mark.parametrize("external", [False, True])
def test_the_command_keeps_the_weights_while_it_waits_for_its_input(plugbay, tmp_path, external):
    (tmp_path / "model").mkdir()
    path, w, pipe = tmp_path / "model/m.onnx", weights(1), tmp_path / "pipe"
    write_model(path, w, external)
    np.savez(tmp_path / "in.npz", x=X, rows=np.arange(2))
    os.mkfifo(pipe)

    def feed():
        with pipe.open("wb") as opened:
            overwrite(path, external)
            opened.write((tmp_path / "in.npz").read_bytes())

    threading.Thread(target=feed, daemon=True).start()
    plugbay("run", path, "--input", pipe, "--output", "y.npy", "--verify")
    assert_allclose(np.load(tmp_path / "y.npy"), expected(w), atol=1e-4)


SAVERS = {
    "c.npz": lambda path, w: np.savez(path, **w),
    "c.safetensors": lambda path, w: path.write_bytes(safetensors.numpy.save(w)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_outlives_its_file(tmp_path, name):
    path, w = tmp_path / name, weights(1)
    SAVERS[name](path, w)
    loaded = pb.load_checkpoint(path)
    SAVERS[name](path, weights(2))
    os.truncate(path, 0)
    for key, array in w.items():
        assert_array_equal(loaded[key].numpy(), array)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_is_mapped_only_when_that_is_asked_for(tmp_path, mmap):
    w, paths = weights(1), [tmp_path / "c.safetensors", tmp_path / "m.onnx"]
    SAVERS["c.safetensors"](paths[0], w)
    write_model(paths[1], w, external=False)
    tensors, loaded = pb.load_checkpoint(paths[0], mmap=mmap), pb.load(paths[1], mmap=mmap)
    maps = Path("/proc/self/maps").read_text()
    assert [str(path) in maps for path in paths] == [mmap, mmap]
    assert_array_equal(tensors["table"].numpy(), w["table"])
    assert_allclose(loaded.run({"x": X, "rows": np.arange(2)})["y"], expected(w), atol=1e-4)


def test_a_checkpoint_can_be_saved_over_its_own_file(tmp_path):
    path, w = tmp_path / "c.npz", weights(1)
    np.savez(path, **w)
    np.savez(path, **pb.load_checkpoint(path))
    with np.load(path) as saved:
        for key, array in w.items():
            assert_array_equal(saved[key], array)


def test_a_file_that_is_written_as_it_loads_is_whole_or_refused(tmp_path):
    path, stop = tmp_path / "c.safetensors", threading.Event()
    versions = [{f"w{i}": np.full(1 << 16, v, np.float32) for i in range(16)} for v in (1, 2)]
    contents = [safetensors.numpy.save(version) for version in versions]
    path.write_bytes(contents[0])

    def rewrite():
        while not stop.wait(0.002):
            contents.reverse()
            path.write_bytes(contents[0])

    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        for _ in range(200):
            try:
                loaded = pb.load_checkpoint(path)
            except (OSError, ValueError, RuntimeError) as error:
                assert any(why in str(error) for why in ("being loaded", "cut off", "empty"))
                continue
            assert {float(it.numpy()[-1]) for it in loaded.values()} in ({1}, {2})
    finally:
        stop.set()
        writer.join()
    assert pb.load_checkpoint(path).keys() == versions[0].keys()


def test_a_write_in_place_that_began_before_the_load_is_not_read_in_part(tmp_path):
    path, size = tmp_path / "c.safetensors", 32 << 20
    safetensors.numpy.save_file({"w": np.zeros(size, np.uint8)}, path)
    start = path.stat().st_size - size
    with path.open("r+b") as file:
        for byte in range(1, 6):
            content = bytes([byte]) * size
            writer = threading.Thread(target=os.pwrite, args=(file.fileno(), content, start))
            writer.start()
            while writer.is_alive() and os.pread(file.fileno(), 1, start)[0] != byte:
                pass
            loaded = np.asarray(pb.load_checkpoint(path)["w"])
            writer.join()
            assert loaded.min() == loaded.max() == byte


LAYERS, WIDTH = 12, 1024
WEIGHTS_MIB = LAYERS * WIDTH * WIDTH * 4 >> 20

MEASURE = """
import json, sys, numpy as np, plugbay

def resident(key="VmRSS"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) >> 10

runtime = plugbay.Runtime(plugins=[sys.argv[1]], options={"queue.kernels": "all"}, discover=False)
device, x = runtime.device(sys.argv[2]), np.ones((1, 1024), np.float32)
before = resident()
model = plugbay.load("m.onnx", device)
y = model.run({"x": x})["y"]
figures = {"y": y.tolist(), "held": resident() - before, "peak": resident("VmHWM") - before}
with open("/proc/self/maps") as maps:
    figures["spilled"] = sum("/spill/" in line for line in maps)
if sys.argv[3:]:
    model.save(sys.argv[3])
    figures["saved"] = resident() - before
print(json.dumps(figures))
"""


def chain(place):
    """Products whose weights lie in `place`, and what the chain gives for a row of ones."""
    rng, nodes, held, y = np.random.default_rng(0), [], {}, np.ones((1, WIDTH))
    for layer in range(LAYERS):
        w = rng.standard_normal((WIDTH, WIDTH), np.float32) / 32
        operands = f"{f'h{layer - 1}' if layer else 'x'} w{layer}"
        if place == "constants":
            nodes.append(node("Constant", "", f"w{layer}", value=numpy_helper.from_array(w)))
        else:
            held[f"w{layer}"] = w.T.copy() if place == "transposed" else w
        nodes.append(node("Gemm", operands, f"h{layer}", transB=int(place == "transposed")))
        y = y @ w
    row = (np.float32, [1, WIDTH])
    if place == "subgraph":
        branch = model(nodes, {}, {f"h{LAYERS - 1}": row}, held).graph
        other = model([node("Neg", "x", "minus")], {}, {"minus": row}).graph
        choice = helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=other)
        nodes = [node("ReduceMax", "x", "most"), node("Cast", "most", "yes", to=9), choice]
        return model(nodes, {"x": row}, {"y": row}), y
    return model([*nodes, node("Identity", f"h{LAYERS - 1}", "y")], {"x": row}, {"y": row}, held), y


@pytest.fixture
def measure(python, tmp_path):
    (tmp_path / "spill").mkdir()

    def run(place, *args, folder=tmp_path / "spill", **options):
        proto, y = chain(place)
        onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=place == "external")
        arguments = (built("libplugbay_fixture_queue.so"), *args)
        done = python.using(TMPDIR=str(folder))("-c", MEASURE, *arguments, **options)
        figures = json.loads(done.stdout)
        assert_allclose(figures["y"], y, atol=1e-4)
        assert list((tmp_path / "spill").iterdir()) == []
        return figures

    return run


@pytest.mark.parametrize(
    ("place", "device"),
    [(place, "cpu:0") for place in ("inline", "external", "transposed", "constants", "subgraph")]
    + [("inline", "queue:0")],
)
def test_a_weight_that_is_repacked_or_taken_is_resident_once(measure, place, device):
    figures = measure(place, device)
    assert figures["spilled"] == LAYERS
    assert figures["held"] < 1.5 * WEIGHTS_MIB
    # A subgraph is read whole before it is decoded.
    assert figures["peak"] < (2.7 if place == "subgraph" else 1.7) * WEIGHTS_MIB


def test_saving_leaves_no_second_copy_resident(measure):
    assert measure("inline", "cpu:0", "copy.onnx")["saved"] < 1.5 * WEIGHTS_MIB


def test_weights_stay_in_memory_where_no_file_can_be_written(measure, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert measure("inline", "cpu:0", folder=tmp_path / "missing")["spilled"] == 0
    assert measure("inline", "cpu:0", preexec_fn=limit)["spilled"] == 0


def test_weights_that_overlap_in_their_file_are_read_once(plugbay, tmp_path):
    count, size = 400, 1 << 20
    data = np.arange(count + size, dtype=np.float32)
    data.tofile(tmp_path / "w.bin")
    nodes = [node("Gather", f"w{i} at", f"y{i}") for i in range(count)]
    proto = model(nodes, {"at": (np.int64, [])}, [f"y{i}" for i in range(count)])
    for i in range(count):
        tensor = proto.graph.initializer.add(name=f"w{i}", dims=[size], data_type=1)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="w.bin")
        tensor.external_data.add(key="offset", value=str(4 * i))

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    np.save(tmp_path / "at.npy", np.int64(7))
    path = save(proto, tmp_path / "m.onnx")
    plugbay("run", path, "--input", "at.npy", "--output", "y.npz", preexec_fn=limit)
    with np.load(tmp_path / "y.npz") as outputs:
        assert [outputs[f"y{i}"] for i in range(count)] == list(data[7 : 7 + count])


def test_layers_that_share_a_weight_share_its_repacked_copy(python, tmp_path):
    w = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 32
    names = ["x", *(f"h{layer}" for layer in range(2 * LAYERS)), "y"]
    nodes = [node("MatMul", f"{a} w", b) for a, b in itertools.pairwise(names)]
    row = (np.float32, [1, WIDTH])
    save(model(nodes, {"x": row}, {"y": row}, {"w": w}), tmp_path / "m.onnx")
    done = python("-c", MEASURE, built("libplugbay_fixture_queue.so"), "cpu:0")
    figures, y = json.loads(done.stdout), np.ones((1, WIDTH))
    for _ in nodes:
        y = y @ w
    assert_allclose(figures["y"], y, atol=1e-3)
    assert figures["peak"] < WEIGHTS_MIB / 2


def test_a_checkpoints_tensor_is_shared_with_numpy(tmp_path):
    for name, write in SAVERS.items():
        write(tmp_path / name, w := weights(1))
        for key, tensor in pb.load_checkpoint(tmp_path / name).items():
            assert_array_equal(np.asarray(tensor, copy=False), w[key])


SPILLED = """
import os, numpy as np, plugbay

def spilled():
    with open("/proc/self/maps") as maps:
        return sum(os.environ["TMPDIR"] in line for line in maps)
"""


def test_shards_that_do_not_fit_in_memory_go_to_files(python, tmp_path):
    """Each shard is within the budget of 70 MiB, and the third takes them past it."""
    for shard in "abc":
        content = {shard: np.full(30 << 20, ord(shard), np.uint8)}
        safetensors.numpy.save_file(content, tmp_path / shard)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {it: it for it in "abc"}}))
    (tmp_path / "spill").mkdir()
    program = """
tensors = plugbay.load_checkpoint("index.json")
print(spilled(), *(chr(it.min().item()) + chr(it.max().item()) for it in tensors.values()))
"""

    def limit():
        resource.setrlimit(resource.RLIMIT_RSS, (140 << 20, 140 << 20))

    done = python.using(TMPDIR=str(tmp_path / "spill"))("-c", SPILLED + program, preexec_fn=limit)
    assert done.stdout.split() == ["1", "aa", "bb", "cc"]


def test_a_forked_child_writes_no_copy_of_its_parents_weights(python, tmp_path):
    write_model(tmp_path / "m.onnx", weights(1), external=False)
    (tmp_path / "spill").mkdir()
    program = """
model = plugbay.load("m.onnx")
if child := os.fork():
    os.waitpid(child, 0)
model.run({"x": np.ones((2, 256), np.float32), "rows": np.arange(2)})
print(spilled())
"""
    done = python.using(TMPDIR=str(tmp_path / "spill"))("-c", SPILLED + program)
    assert done.stdout.split() == ["0", "1"]
