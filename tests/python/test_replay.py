"""A model that is run again gets a schedule, and then a recording. Neither changes a result."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import plugbay
from onnx_models import model, node, parse, reference
from queue_journal import Journal
from reruns import RUNS

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

# Of its two lookups, each output depends on one.
LOOKUPS = parse("""
g (float[n, 3] x, int64[n] i, int64[n] j) => (float[n, 3] y, float[n, 3] z)
    <float[3, 3] w = {1, 2, 0, -1, 0.5, 3, 0, 1, -2}> {
    product = MatMul(x, w)
    first = Gather(product, i)
    power = Exp(first)
    y = Add(power, x)
    second = Gather(w, j)
    z = Sub(second, product)
}""")


def given(seed, rows=4):
    random = np.random.default_rng(seed)
    indices = {"i": random.integers(rows, size=rows), "j": random.integers(3, size=rows)}
    return {"x": random.standard_normal((rows, 3), np.float32), **indices}


def assert_right(outputs, inputs, built=LOOKUPS):
    for got, want in zip(outputs, reference(built, inputs).values(), strict=True):
        np.testing.assert_allclose(np.asarray(got), want, 1e-5, 1e-6, strict=True)


@pytest.fixture
def queue(queue_runtime, tmp_path):
    """Loads a model on a `queue:0` that records, and gives it with that device's journal."""
    journal = Journal(tmp_path / "journal")

    def load(built=LOOKUPS, **options):
        options = {"record": "on", "journal": str(journal.path), "delay_us": 50} | options
        runtime = queue_runtime(**options)
        return plugbay.load(built.SerializeToString(), "queue", runtime=runtime), journal

    yield load
    gc.collect()
    assert journal.entries("violation:") == []


def test_a_shape_is_recorded_once_and_then_takes_no_launch(queue):
    loaded, journal = queue()
    counts = []
    for seed in range(6):
        assert_right(loaded(**given(seed)), given(seed))
        counts.append([journal.count(what) for what in ("launch", "begin", "replay")])
    assert counts == [[6, 0, 0], [12, 0, 0], *([12, 1, replays] for replays in range(1, 5))]


def test_a_shape_that_never_returns_is_never_recorded(queue):
    loaded, journal = queue()
    for rows in range(1, 40):
        loaded(**given(rows, rows))
    assert journal.count("begin") == 0


def test_results_that_are_still_held_keep_their_values(queue):
    loaded, journal = queue(delay_us=500)
    held = [loaded(**given(seed)) for seed in range(10)]
    assert journal.count("replay") == 8
    for seed, outputs in enumerate(held):
        assert_right(outputs, given(seed))


def test_a_result_can_be_the_next_replays_input(queue):
    built = parse("g (float[3] x) => (float[3] y) { twice = Add(x, x) y = Add(twice, x) }")
    loaded, journal = queue(built)
    results = [np.float32([1, 2, -1])]
    for _ in range(8):
        results.append(loaded(results[-1]))
    assert [float(result[1]) for result in results] == [2.0 * 3**power for power in range(9)]
    assert journal.count("replay") == 6


def test_threads_share_one_recording(queue):
    loaded, journal = queue()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: loaded.run(given(seed)).values(), range(80)))
    for seed, outputs in enumerate(results):
        assert_right(outputs, given(seed))
    assert journal.count("begin") == 1 and journal.count("replay") > 0


@pytest.mark.parametrize("step", ["begin", "kernel", "end", "replay"])
def test_after_a_failed_recording_the_kernels_are_launched_and_it_is_not_tried_again(queue, step):
    loaded, journal = queue(record=f"fail_{step}")
    for seed in range(6):
        assert_right(loaded(**given(seed)), given(seed))
    assert (journal.count("failed"), journal.count("launch")) == (1, 6 * 6)
    loaded.device.synchronize()
    assert journal.count("destroy") == journal.count("end")


@pytest.mark.parametrize("record", ["on", "off"])
def test_a_bad_index_spoils_only_the_result_that_depends_on_it_and_only_in_its_run(queue, record):
    loaded, _ = queue(record=record)
    runs = []
    for seed in range(9):
        bad = [None, "i", "j"][seed % 3]
        inputs = given(seed) | ({bad: np.int64([0, 1, 99, 0])} if bad else {})
        runs.append((bad, loaded(**inputs), reference(LOOKUPS, given(seed))))
    for bad, (y, z), want in runs:
        for name, index, got, number in [("y", "i", y, 1), ("z", "j", z, 4)]:
            if bad == index:
                with pytest.raises(IndexError, match=f"{number}.*Gather|Gather.*{number}"):
                    got.numpy()
            else:
                np.testing.assert_allclose(got.numpy(), want[name], 1e-5, 1e-6)


def test_a_bad_input_spoils_what_a_replay_makes_of_it(queue):
    loaded, _ = queue()
    for seed in range(RUNS):
        inputs = given(seed)
        table = plugbay.tensor(inputs["j"], device=loaded.device)
        y, z = loaded(**inputs | {"j": table.apply("Gather", plugbay.tensor([0, 1, 2, 9]))})
        np.testing.assert_allclose(y.numpy(), reference(LOOKUPS, inputs)["y"], 1e-5, 1e-6)
        with pytest.raises(IndexError, match="Gather"):
            z.numpy()


def test_a_runs_fault_words_are_read_back_once(queue):
    names = [f"v{index}" for index in range(41)]
    nodes = [node("Gather", f"{a} i", b) for a, b in pairwise(names)]
    inputs = {"v0": np.float32([1, 2, 3]), "i": np.int64([1, 2, 0])}
    loaded, journal = queue(model(nodes, inputs, [names[-1]]), record="off")
    loaded.run(inputs)
    before = journal.count("read")
    assert loaded.run(inputs)["v40"].tolist() == [2, 3, 1]
    assert journal.count("read") - before == 2, "the words, and the result"


def test_a_random_op_draws_again_in_each_replay(reruns):
    built = parse("""g (float[64] x) => (float[64] y) {
        twice = Add(x, x)
        noise = RandomNormalLike<seed = 3.0>(x)
        sum = Add(twice, noise)
        y = Sub(sum, twice)
    }""")
    x, before = np.zeros(64, np.float32), reruns.replays()
    draws = {device: [] for device in ("cpu", "deferred")}
    for device, drawn in draws.items():
        loaded = reruns.load(built, device)
        drawn.extend(loaded(x).numpy().tobytes() for _ in range(8))
    assert len(set(draws["deferred"])) == 8 and reruns.replays() > before
    assert draws["deferred"] == draws["cpu"]


@pytest.mark.parametrize("op", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
@pytest.mark.parametrize("device", ["cpu", "deferred", "queue"])
def test_an_op_with_no_seed_draws_again_in_each_run_and_in_each_turn(reruns, op, device):
    built = parse(f"""g (float[128] x) => (float[128] y, float[4, 128] z) <int64 n = {{4}}> {{
        p = Add(x, x)
        noise = {op}(p)
        y = Add(noise, noise)
        z = Loop(n, ) <body = b (int64 i, bool c) => (bool d, float[128] drawn) {{
            d = Identity(c)
            drawn = {op}(p)
        }}>
    }}""")
    loaded = reruns.load(built, device)
    runs = [loaded.run(np.full(128, 0.25, np.float32)) for _ in range(8)]
    assert len({run["y"].tobytes() for run in runs}) == 8
    assert len({turn.tobytes() for run in runs for turn in run["z"]}) == 32


@pytest.mark.parametrize(
    "rest",
    [
        "y = ReduceSum<keepdims = 0>(places)",
        "twice = Add(places, places) y = ReduceSum<keepdims = 0>(twice)",
        "y = Size(places)",
    ],
)
def test_a_fault_passes_through_a_tensor_that_it_has_left_empty(reruns, rest):
    built = parse(f"""g (float[3] x, int64[2] i) => (int64 y) <float far = {{1e30}}> {{
        picked = Gather(x, i)
        is_far = Greater(picked, far)
        places = NonZero(is_far)
        {rest}
    }}""")
    loaded = reruns.load(built, "deferred")
    for _ in range(2 * RUNS):
        with pytest.raises(IndexError, match="Gather"):
            loaded.run(np.float32([1, 2, 3]), np.int64([0, 7]))
        assert loaded.run(np.float32([1, 2, 3]), np.int64([0, 1]))["y"] == 0


def test_a_kernel_that_cannot_be_recorded_leaves_its_neighbours_recorded(queue):
    built = parse("""g (float[1, 1, 4] x) => (float[1, 1, 2] y) {
        twice = Add(x, x)
        pooled = MaxPool<kernel_shape = [2], strides = [2]>(twice)
        y = Exp(pooled)
    }""")
    loaded, journal = queue(built)
    for seed in range(5):
        inputs = {"x": np.random.default_rng(seed).standard_normal((1, 1, 4), np.float32)}
        assert_right(loaded.run(inputs).values(), inputs, built)
    assert (journal.count("begin"), journal.count("launch MaxPool")) == (2, 5)


def test_a_shape_that_depends_on_data_is_worked_out_in_every_run(reruns):
    built = parse("""g (float[8] x, int64[1] end) => (float[?] y, float[?] z) <float zero = {0}> {
        is_high = Greater(x, zero)
        high = Compress(x, is_high)
        power = Exp(high)
        y = Add(power, high)
        start = Constant<value_ints = [1]>()
        part = Slice(x, start, end)
        z = Mul(part, part)
    }""")
    for device in ("cpu", "deferred", "queue"):
        loaded, random = reruns.load(built, device), np.random.default_rng(0)
        for _ in range(60):
            inputs = {"x": random.standard_normal(8, np.float32), "end": random.integers(9, size=1)}
            assert_right(loaded.run(inputs).values(), inputs, built)


def test_inputs_of_one_shape_may_differ_in_strides_and_offset(reruns):
    built = parse("""g (float[3, 3] x) => (float[3, 3] y, float[3, 3] t, float[9] flat) {
        t = Transpose(x)
        y = MatMul(t, x)
        sizes = Constant<value_ints = [9]>()
        flat = Reshape(t, sizes)
    }""")
    whole = np.random.default_rng(0).standard_normal((6, 6), np.float32)
    keys = [np.s_[:3, :3], np.s_[3:, 2:5], np.s_[::2, ::2], np.s_[::-2, 1::2]]
    for device in ("cpu", "deferred", "queue"):
        loaded = reruns.load(built, device)
        tensor = plugbay.tensor(whole, device=loaded.device)
        for key in keys * 8:
            assert_right(loaded(tensor[key]), {"x": whole[key].copy()}, built)
        np.testing.assert_array_equal(tensor.numpy(), whole)


def test_a_loops_first_turn_leaves_the_value_that_later_turns_overwrite(reruns):
    built = parse("""g (float[3] x) => (float[3] y) <int64 n = {6}> {
        start = Exp(x)
        end = Loop(n, , start) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
            d = Identity(c)
            w = Add(v, x)
        }>
        y = Add(end, start)
    }""")
    x = np.float32([1, 2, 3])
    for where, outputs in reruns(built, {"x": x}):
        np.testing.assert_allclose(outputs["y"], 2 * np.exp(x) + 6 * x, 1e-6, err_msg=where)


def test_waiting_for_each_op_replays_nothing(queue):
    loaded, journal = queue()
    with plugbay.synchronous():
        for seed in range(RUNS):
            assert_right(loaded(**given(seed)), given(seed))
    assert journal.count("begin") == 0


def test_a_recordings_memory_is_given_up_on_request_and_with_its_model(queue):
    loaded, journal = queue()
    device = loaded.device
    loaded.run(given(0))
    device.release_cached_memory()
    weights = device.memory().in_use
    for cycle in (1, 2):
        for seed in range(RUNS):
            assert_right(loaded.run(given(seed)).values(), given(seed))
        assert device.memory().in_use > weights and journal.count("begin") == cycle
        device.release_cached_memory()
        assert (device.memory().in_use, journal.count("destroy")) == (weights, cycle)
    loaded.run(given(0))
    del loaded
    device.synchronize()
    assert (device.memory().in_use, journal.count("destroy")) == (0, 3)


def test_a_recording_that_goes_unused_is_destroyed(queue):
    loaded, journal = queue(delay_us=0)
    for rows in [4] * RUNS + [5] * 600:
        loaded.run(given(0, rows))
    assert (journal.count("begin"), journal.count("destroy")) == (2, 1)


def test_a_model_that_just_fits_runs_as_often_as_it_is_asked_to(queue):
    # Three tensors fill the device, and the sizes leave an arena no block to use twice.
    built = parse("""g (float[n] x) => (float y) <int64[1] axes = {0}> {
        a = Concat<axis = 0>(x, x)
        s = ReduceSum<keepdims = 0>(a, axes)
        b = Sub(x, s)
        c = Sub(b, x)
        y = ReduceMax<keepdims = 0>(c, axes)
    }""")
    loaded, _ = queue(built, memory=(4 << 20) + (64 << 10), delay_us=0)
    x = np.zeros(1 << 18, np.float32)
    x[7] = 1
    assert [float(loaded.run(x)["y"]) for _ in range(RUNS)] == [-2.0] * RUNS
