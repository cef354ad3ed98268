"""Caches shrink to recent use, a steady run allocates nothing, and constants are made once."""

import json

import numpy as np
import pytest

import onnx_models as models
import plugbay as pb

MIB = 1 << 20
# Three tensors of the input's size are alive at once.
SPREAD = "g (float[n] x) => (float[n] y) { a = Add(x, x) b = Add(a, x) y = Add(a, b) }"


def floats(size):
    return np.ones(int(size) // 4, np.float32)


@pytest.fixture
def saved(tmp_path):
    return lambda text, name="model": models.save(models.parse(text), tmp_path / f"{name}.onnx")


@pytest.fixture(params=["cpu", "queue"])
def device(request, queue_runtime):
    return queue_runtime(delay_us=0).device(request.param)


def held(device):
    device.synchronize()
    memory = device.memory()
    return memory.in_use + memory.cached


def test_a_dropped_model_leaves_nothing_cached_even_by_its_late_results(saved, device):
    model = pb.load(saved(SPREAD), device)
    result = model(floats(8 * MIB))
    assert device.memory().cached >= 8 * MIB
    del model
    assert held(device) == 8 * MIB
    assert result[-1].item() == 5
    del result
    assert held(device) < MIB


def test_a_dropped_model_that_only_a_tape_ran_leaves_nothing_cached(saved, device):
    text = "g (float[n] x) => (float[n] y) <float w = {2}> { a = Add(x, w) y = Add(a, a) }"
    model = pb.load(saved(text), device)
    with pb.Tape(model.weights()) as tape:
        result = model(floats(8 * MIB))
    del tape, result
    assert held(device) >= 16 * MIB
    del model
    assert held(device) < MIB


def test_one_large_request_is_forgotten_after_small_ones(saved, device):
    model = pb.load(saved(SPREAD), device)
    model.run(floats(8 * MIB))
    assert held(device) >= 16 * MIB
    for _ in range(20):
        model.run(floats(1024))
    assert held(device) < MIB


def test_one_large_eager_op_is_forgotten_after_small_ones():
    cpu = pb.Runtime(discover=False).device("cpu")
    small = pb.tensor([1.0], device=cpu)
    small.expand(4 * MIB).exp()
    assert held(cpu) >= 16 * MIB
    for _ in range(20_000):
        small + small
    assert held(cpu) < MIB


DECODER = """g (float[n, 2048] past, float[1, 2048] new) => (float[m, 2048] present) {
    joined = Concat<axis = 0>(past, new)
    present = Relu(joined)
}"""
DECODING_LOOP = """g (int64 count, float[1, 2048] new) => (float[m, 2048] present) {
    present = Loop(count, , new) <body = turn (int64 i, bool go, float[n, 2048] past)
        => (bool on, float[m, 2048] next) { on = Identity(go) next = Concat<axis = 0>(past, new) }>
}"""


@pytest.mark.parametrize("way", ["runs", "loop"])
def test_decoding_keeps_only_its_last_sizes(saved, way):
    cpu = pb.Runtime(discover=False, threads=1).device("cpu")
    past = new = pb.tensor(np.ones((1, 2048), np.float32), device=cpu)
    model = pb.load(saved(DECODER if way == "runs" else DECODING_LOOP), cpu)
    for _ in range(600 if way == "runs" else 0):
        past = model(past, new)
    past = past if way == "runs" else model(600, new)
    assert past.shape == (601, 2048)
    # Keeping two blocks of every size that has passed would take over 20 times the last.
    assert held(cpu) < 7 * 601 * 2048 * 4


@pytest.mark.parametrize(
    ("cycle", "warm_ups"), [("a", 1), ("aA", 1), ("aB", 1), ("A" + "b" * 40, 2)], ids=str
)
def test_work_that_repeats_allocates_nothing(saved, queue_runtime, tmp_path, cycle, warm_ups):
    """Each letter is a run of one of two models, and a capital is a large one."""
    journal = tmp_path / "journal"
    device = queue_runtime(journal=journal, delay_us=0).device("queue")
    loaded = {name: pb.load(saved(SPREAD, name), device) for name in "ab"}
    small, large = (pb.tensor(floats(size), device=device) for size in (4096, 3 * MIB))

    def allocations(count):
        for letter in cycle * count:
            loaded[letter.lower()](large if letter.isupper() else small)
        device.synchronize()
        return journal.read_text().count(" allocate device")

    assert allocations(warm_ups) == allocations(max(3, 40 // len(cycle))) > 0


RESIDENT = """
import json, sys, threading
import numpy as np
import plugbay

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20

def serve():
    model.run(x[:, :, :8, :8])
    sizes.append(resident())
    # Once the C library has freed a block this large, it keeps smaller ones in its heap.
    np.ones(30 << 20, np.uint8)
    model.run(x)
    sizes.append(resident())

x, sizes = np.ones((1, 4, 1024, 1024), np.float32), []
runtime = plugbay.Runtime(threads=8)
model = plugbay.load(sys.argv[1], runtime=runtime)
thread = threading.Thread(target=serve)
thread.start()
thread.join()
del model
print(json.dumps([*sizes, resident()]))
"""


def test_the_process_shrinks_when_a_model_is_dropped(python):
    branches = [models.node("Conv", "x w", f"c{at}", group=4) for at in range(8)]
    nodes = [*branches, models.node("Max", " ".join(f"c{at}" for at in range(8)), "most")]
    nodes.append(models.node("ReduceSum", "most", "y"))
    weights = {"w": np.ones((4, 1, 3, 3), np.float32)}
    graph = models.model(nodes, {"x": (np.float32, [1, 4, "h", "w"])}, ["y"], weights)
    path = models.save(graph, python.folder / "model.onnx")
    before, busy, after = json.loads(python("-c", RESIDENT, path).stdout)
    assert busy - before > 100
    assert after - before < 12


def test_a_large_result_of_shapes_is_forgotten_after_other_shapes(saved):
    text = """g (float[n] x) => (float[n, n] y) <int64[1] one = {1}> {
        n = Shape(x) square = Concat<axis = 0>(n, n) zeros = ConstantOfShape(square)
        ones = Exp(zeros) y = Add(ones, x) }"""
    model = pb.load(saved(text), runtime=pb.Runtime(discover=False))
    model.run(floats(4 * 1024))
    assert model.device.memory().in_use >= 4 * MIB
    for _ in range(70):
        model.run(floats(16))
    assert model.device.memory().in_use < MIB


def test_a_tape_over_ever_new_sizes_keeps_a_bounded_part_of_their_masks():
    cpu = pb.Runtime(discover=False).device("cpu")
    for size in range(2000, 2040):
        x = pb.ones((1, 1), device=cpu).expand(size, size)
        with pb.Tape(x):
            x.apply("Trilu")
    # Each mask has about 4 MB.
    assert cpu.memory().in_use <= 64 * MIB


SLICED = """g (float[n] x) => (float[n, n] y)
    <int64[2] sizes = {{{0}, {0}}}, int64[2] zeros = {{0, 0}},
     int64 two = {{2}}, bool yes = {{1}}> {{
    ones = ConstantOfShape<value = float[1] {{1}}>(sizes)
    {1}
    n = Shape(x) square = Concat<axis = 0>(n, n) corner = Slice(table, zeros, square)
    y = Add(corner, x) }}"""
IN_A_LOOP = """table = Loop(two, yes, ones) <body = turn (int64 i, bool go, float[a, b] last)
    => (bool on, float[a, b] next) { on = Identity(go) next = Trilu<upper = 0>(last) }>"""


@pytest.mark.parametrize(
    ("size", "maker"),
    [
        pytest.param(4096, "table = Trilu<upper = 0>(ones)", id="folded"),
        pytest.param(8200, "table = Trilu<upper = 0>(ones)", id="too large to fold"),
        pytest.param(64, IN_A_LOOP, id="never folded"),
    ],
)
def test_a_constant_that_is_sliced_by_the_length_is_made_once(saved, size, maker):
    """Making it again would leave its block in the allocator's cache, or in the shape cache."""
    cpu = pb.Runtime(discover=False).device("cpu")
    model = pb.load(saved(SLICED.format(size, maker)), cpu)
    model.run(floats(4))
    cpu.release_cached_memory()
    at_first = held(cpu)
    for length in (2, 3, 5):
        result = model.run(floats(4 * length))["y"]
        np.testing.assert_array_equal(result, np.tril(np.ones((length, length))) + 1)
    assert held(cpu) - at_first < 2048
