"""A cache that a loop feeds back to a model is appended in place, and no tensor ever changes."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plugbay
from onnx_models import parse, reference
from queue_journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

BATCH, HEADS, SIZE = 2, 3, 4
STEP = parse(f"""
g (float[b, {HEADS}, n, {SIZE}] past, float[b, {HEADS}, m, {SIZE}] new)
    => (float[b, {HEADS}, ?, {SIZE}] present, float[b, {HEADS}, m, ?] scores) {{
    present = Concat<axis = 2>(past, new)
    keys = Transpose<perm = [0, 1, 3, 2]>(present)
    scores = MatMul(new, keys)
}}""")
DEVICES = ["cpu", "deferred", "queue"]


def tokens(seed, count=1):
    """Small whole numbers, so that products are exact."""
    shape = (BATCH, HEADS, count, SIZE)
    return np.random.default_rng(seed).integers(-9, 9, shape).astype(np.float32)


class Cache:
    """A tensor that the model gave, with the values that it must have for good."""

    def __init__(self, step, tensor, values):
        self.step, self.tensor, self.values = step, tensor, values

    @staticmethod
    def grown(step, length=40):
        """One that has room after it."""
        return Cache(step, tokens(0, length), tokens(0, length)).add(1).add(2).add(3)

    def add(self, seed, count=1):
        new = tokens(seed, count)
        present, scores = self.step(self.tensor, new)
        values = np.concatenate([self.values, new], axis=2)
        np.testing.assert_array_equal(scores.numpy(), new @ values.swapaxes(2, 3))
        return Cache(self.step, present, values)

    def __getitem__(self, span):
        return Cache(self.step, self.tensor[:, :, span], self.values[:, :, span])

    def check(self):
        np.testing.assert_array_equal(self.tensor.numpy(), self.values)


@pytest.fixture(params=DEVICES)
def step(request, reruns):
    return reruns.load(STEP, request.param)


def test_200_tokens_after_2048_copy_the_old_cache_at_most_twice(queue_runtime, tmp_path):
    journal = Journal(tmp_path / "journal")
    runtime = queue_runtime(journal=str(journal.path), delay_us=0, strided="MatMul", record="on")
    step = plugbay.load(STEP.SerializeToString(), "queue", runtime=runtime, strict=True)
    old = tokens(0, 2048)
    cache = Cache(step, plugbay.tensor(old, device=step.device), old)
    for seed in range(200):
        cache = cache.add(seed)
    copied = journal.bytes("copied") + journal.bytes("copy local")
    # The second copy takes the first token along.
    assert copied == 2 * old.nbytes + 201 * tokens(0).nbytes
    cache.check()
    assert journal.entries("violation:") == []


def test_a_long_cache_takes_little_more_room_than_it_needs(reruns):
    step = reruns.load(STEP, "cpu")
    before, cache = step.device.memory().in_use, Cache.grown(step, 1)
    for seed in range(1000):
        cache = cache.add(seed, 1 + seed % 3)
        assert step.device.memory().in_use - before < 1.5 * cache.values.nbytes + 512
    cache.check()


def test_two_continuations_of_one_cache_stay_apart(step):
    root = Cache.grown(step)
    first, second = root.add(10), root.add(20)
    longer = [first.add(11), second.add(21), first.add(12).add(13)]
    for cache in (root, first, second, *longer):
        cache.check()


def test_a_cache_that_is_cut_back_and_continued_leaves_the_longer_one_unchanged(step):
    longer = Cache.grown(step).add(4)
    other = longer[:-2].add(5).add(6)
    for cache in (longer, other, longer.add(7)):
        cache.check()


def test_a_cache_may_be_a_window_a_part_of_the_batch_or_a_reordering_of_an_earlier_one(step):
    cache = Cache.grown(step)
    caches = [cache]
    for seed in range(30):
        caches.append(caches[-1][1:].add(seed))
    last = caches[-1]
    caches += [last[::-1].add(1), last[::2].add(2), last[:0].add(3), last.add(4, 0)]
    caches.append(Cache(step, last.tensor[::-1], last.values[::-1]).add(5))
    caches.append(Cache(step, last.tensor[:, ::-1], last.values[:, ::-1]).add(6))
    present, _ = step(last.tensor[1:], tokens(7)[1:])
    caches.append(Cache(step, present, np.concatenate([last.values, tokens(7)], axis=2)[1:]))
    for cache in (*caches, last.add(8)):
        cache.check()


def test_threads_that_continue_one_cache_each_get_their_own(step):
    root = Cache.grown(step, 400)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            caches = list(pool.map(root.add, range(4)))
            for cache in (root, *caches):
                cache.check()
            root = caches[0]


ROWS = parse("""g (float[n, 2] past, int64[1] index) => (float[?, 2] present)
    <float[2, 2] table = {1, 2, 3, 4}> {
    row = Gather(table, index)
    present = Concat<axis = 0>(past, row)
}""")


def rows(step):
    cache = np.zeros((20, 2), np.float32)
    for _ in range(3):
        cache = step(cache, [0])
    return cache


@pytest.mark.parametrize("device", ["deferred", "queue"])
def test_a_bad_token_spoils_only_the_caches_that_have_it(reruns, device):
    step = reruns.load(ROWS, device)
    sound = rows(step)
    spoilt = step(sound, [5])
    for cache in (spoilt, step(spoilt, [1])):
        with pytest.raises(IndexError, match="Gather"):
            cache.numpy()
    assert sound.tolist()[-1] == [1, 2]
    assert step(sound, [1]).tolist()[-2:] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("is_exported_first", [True, False])
def test_a_library_that_writes_to_one_length_of_a_cache_changes_no_other(reruns, is_exported_first):
    step = reruns.load(ROWS, "cpu")
    shorter = rows(step)
    longer = None if is_exported_first else step(shorter, [1])
    lent = [np.from_dlpack(shorter), np.asarray(shorter)]
    longer = step(shorter, [1]) if longer is None else longer
    for array in lent:
        ctypes.memset(array.ctypes.data, 0x40, 8)
    assert longer.tolist()[0] == [0, 0]


def test_a_loop_inside_a_model_appends_in_place_too(queue_runtime, tmp_path):
    built = parse("""g (float[n, 4] x) => (float[?, 4] y)
        <int64 turns = {100}, float[1, 4] row = {1, 2, 3, 4}> {
        y = Loop(turns, , x) <body = b (int64 i, bool c, float[?, 4] v) => (bool d, float[?, 4] w) {
            d = Identity(c)
            w = Concat<axis = 0>(v, row)
        }>
    }""")
    journal = Journal(tmp_path / "journal")
    runtime = queue_runtime(journal=str(journal.path), delay_us=0)
    x = np.zeros((1000, 4), np.float32)
    y = plugbay.load(built.SerializeToString(), "queue", runtime=runtime).run(x)["y"]
    np.testing.assert_array_equal(y, np.concatenate([x, [[1, 2, 3, 4]] * 100]))
    assert journal.bytes("copied") < 3 * x.nbytes


# `quarter` is the same for four tokens in a row, so it seems steady, as a value and as a size.
DECODER = parse("""
g (float[b, n, 4] past, float[b, m, 4] x) => (float[b, ?, 4] present, float[b, m, 4] y, float[?] z)
{
    one = Constant<value = int64 {1}>()
    four = Constant<value = int64 {4}>()
    zeros = Constant<value = int64[1] {0}>()
    flat = Constant<value = int64[1] {-1}>()
    before = Shape(past)
    n = Gather(before, one)
    quarter = Div(n, four)
    sizes = Shape(x)
    m = Gather(sizes, one)
    end = Add(n, m)
    range = Range(n, end, one)
    positions = Cast<to = 1>(range)
    column = Unsqueeze(positions, flat)
    placed = Add(x, column)
    line = Reshape(placed, flat)
    new = Reshape(line, sizes)
    present = Concat<axis = 1>(past, new)
    keys = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, keys)
    mixed = MatMul(scores, present)
    factor = Cast<to = 1>(quarter)
    scaled = Mul(mixed, factor)
    own = Shape(scaled)
    all = Reshape(scaled, flat)
    moved = Add(all, line)
    y = Reshape(moved, own)
    count = Unsqueeze(quarter, zeros)
    first = Slice(line, zeros, count)
    z = Add(first, first)
}""")


@pytest.mark.parametrize("device", DEVICES)
def test_each_token_is_right_though_sizes_that_seemed_steady_change(reruns, device):
    step, random = reruns.load(DECODER, device), np.random.default_rng(0)
    for batch in (2, 3, 2):
        ours = theirs = np.zeros((batch, 0, 4), np.float32)
        for count in [4, *[1] * 9, 2, 2, 2, 2, *[1] * 6]:
            x = random.integers(-2, 3, (batch, count, 4)).astype(np.float32)
            results, expected = step(ours, x), reference(DECODER, {"past": theirs, "x": x})
            for result, want in zip(results, expected.values(), strict=True):
                np.testing.assert_array_equal(result.numpy(), want, strict=True)
            ours, theirs = results[0], expected["present"]


def test_the_steps_that_do_not_see_the_cache_grow_are_replayed_for_each_token(reruns):
    step, x = reruns.load(DECODER, "deferred"), np.ones((1, 1, 4), np.float32)
    cache, replays = np.zeros((1, 0, 4), np.float32), []
    for _ in range(40):
        before = reruns.replays()
        cache = step(cache, x)[0]
        cache.numpy()
        replays.append(reruns.replays() - before)
    assert all(replays[10:])
