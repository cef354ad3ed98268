"""The ops that genai's builder writes give ONNX Runtime's answers, and a cache grows in place."""

import itertools

import numpy as np
import pytest

from microsoft_ops import OPSET, alone, answers, grouped_query, in_float16, int32, microsoft
from onnx_models import model, node, reference
from op_checks import Noise, ints, use

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

noise = Noise()

# New tokens, the lengths after them, and the length of the past.
CALLS = {
    "first prompt": (5, [5], 0),
    "first prompt with no past": (3, [3, 3], None),
    "padded prompts": (5, [5, 1, 3], 0),
    "prompt into a buffer": (4, [2, 4], 9),
    "first token": (1, [1], 0),
    "token": (1, [7], 6),
    "tokens of uneven sequences": (1, [3, 8, 5], 7),
    "token into a buffer": (1, [4, 2], 9),
    "later prompt": (3, [7], 4),
    "later prompt into a buffer": (3, [7], 11),
}
FEATURES = [
    {"packed": True, "pairs": 16},
    {"pairs": 8, "rotary_interleaved": 1, "scale": 0.1},
    {"local_window_size": 2, "bias": (1, 4)},
    {"softcap": 1.5, "bias": (1, 1), "smooth_softmax": 1},
    {"sinks": True, "local_window_size": 4},
    {"causal": 0},
]


def test_grouped_query_attention(check):
    pairs = zip(CALLS.values(), itertools.cycle(FEATURES))
    uses = [grouped_query(*call, **features) for call, features in pairs]
    uses += [
        grouped_query(1, [3, 8], 7, pairs=16, local_window_size=2, bias=(2, 1)),
        grouped_query(1, [4], 9, total=9, bias=(1, 1)),
        grouped_query(1, [4, 4], 3, pairs=16, positions=ints(9, 2)[:, None]),
        grouped_query(2, [5], 3, pairs=16, positions=ints(9, 2)[None]),
        grouped_query(2, [2, 2], 0, pairs=16, positions=ints(3, 0, 7, 1).reshape(2, 2)),
        in_float16(grouped_query(3, [3, 2], 0, packed=True, pairs=16)),
        in_float16(grouped_query(1, [7], 6, pairs=16)),
    ]
    check(uses, OPSET, reference)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_each_call_with_each_pair_of_features(check, call):
    both = [one | other for one, other in itertools.combinations([{}, *FEATURES], 2)]
    allowed = [it for it in both if not {"causal", "local_window_size"} <= it.keys()]
    uses = [grouped_query(*CALLS[call], **features) for features in allowed]
    # Under a window, ONNX Runtime's two kernels disagree on padding, so only real rows count.
    tokens, lengths, _ = CALLS[call]
    for each in [
        it for it in uses if "local_window_size" in it.attributes and min(lengths) < tokens
    ]:
        wanted, found = answers(each), list(check.run([each], OPSET).values())
        is_real = np.arange(tokens) < np.array(lengths)[:, None]
        wanted[0][~is_real] = found[0][~is_real]
        each.gives(*wanted)
    check(uses, OPSET, reference)


@pytest.mark.slow
def test_long_sequences(check):
    calls = [(150, [150, 70], 0), (1, [300, 41], 299), (70, [200], 130)]
    windows = [{}, {"local_window_size": 33}]
    uses = [grouped_query(*call, pairs=16, **it) for call in calls for it in windows]
    check(uses, OPSET, reference)


def test_later_prompts_in_a_batch_give_what_each_gives_alone(reruns):
    """ONNX Runtime takes only one at a time."""
    batch, parts = grouped_query(3, [7, 4], 4, pairs=16), []
    for entry in range(2):
        one = grouped_query(3, [7], 4, pairs=16)
        one.inputs = [x[entry : entry + 1] for x in batch.inputs[:6]] + batch.inputs[6:]
        parts.append(answers(one))
    for where, outputs in reruns(*alone(batch)):
        for found, wanted in zip(outputs.values(), zip(*parts, strict=True), strict=True):
            np.testing.assert_allclose(found, np.concatenate(wanted), 1e-5, 1e-5, err_msg=where)


def decoder(**attributes):
    """One attention, declared as the builder does."""
    each = grouped_query(1, [1], 0, packed=True, pairs=16, total=60, **attributes)
    cache = (np.float32, ["batch", 2, "past", 32])
    inputs = {"x": (np.float32, ["batch", "tokens", 256]), "k": cache, "v": cache}
    inputs |= {"last": (np.int32, ["batch"]), "total": (np.int32, [])}
    step = node(each.op, "x _ _ k v last total cos sin", "y keys values", **each.attributes)
    angles = dict(zip(["cos", "sin"], each.inputs[7:9], strict=True))
    return model([step], inputs, ["y", "keys", "values"], angles)


@pytest.mark.parametrize("device", ["cpu", "deferred", "queue"])
def test_a_cache_that_is_fed_back_gives_each_step_its_answer(reruns, device):
    graph, empty = decoder(), np.zeros((1, 2, 0, 32), np.float32)
    loaded, ours, theirs, total = reruns.load(graph, device), [empty] * 2, [empty] * 2, 0
    for tokens in [40, 1, 1, 1, 1, 2, 1]:
        total += tokens
        x, lengths = noise(1, tokens, 256), [int32(total - 1), np.array(total, np.int32)]
        y, *ours = loaded(x, *ours, *lengths)
        feeds = dict(zip(["x", "k", "v", "last", "total"], [x, *theirs, *lengths], strict=True))
        wanted, *theirs = reference(graph, feeds).values()
        for found, want in zip([y, *ours], [wanted, *theirs], strict=True):
            np.testing.assert_allclose(found.numpy(), want, 1e-5, 1e-5)


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(
    ("lengths", "later"), [([2], [1, 1, 1, 9, 1, 3, 1, 1]), ([13, 3, 9], [1] * 6)], ids=str
)
def test_a_sliding_cache_holds_the_latest_tokens(reruns, capacity, lengths, later):
    """ONNX Runtime takes no padding with such a cache, so it is given each sequence alone."""
    graph, lengths = decoder(sliding_window_cache=1, local_window_size=4), int32(*lengths)
    loaded = reruns.load(graph, "queue")
    ours = dict.fromkeys(["keys", "values"], noise(len(lengths), 2, capacity, 32))
    theirs = [dict.fromkeys(ours, noise(1, 2, capacity, 32)) for _ in lengths]

    def feeds(x, caches, lengths):
        counts = {"last": lengths - 1, "total": np.array(lengths.max())}
        return {"x": x, "k": caches["keys"], "v": caches["values"], **counts}

    for step, tokens in enumerate([int(lengths.max()), *later]):
        lengths, x = lengths + tokens * (step > 0), noise(len(lengths), tokens, 256)
        ours = loaded.run(feeds(x, ours, lengths))
        for at, length in enumerate(lengths):
            one = slice(at, at + 1)
            wanted = theirs[at] = reference(graph, feeds(x[one, :length], theirs[at], lengths[one]))
            np.testing.assert_allclose(ours["y"][one, :length], wanted["y"], 1e-5, 1e-5)
            # The schema says how many rows are resident, and leaves the rest open.
            gap = capacity - 4 + 1
            held = np.s_[:, : length + min(capacity - length, 0) // gap * gap]
            for name in ["keys", "values"]:
                np.testing.assert_allclose(ours[name][at][held], wanted[name][0][held], 1e-5, 1e-5)


def test_a_token_copies_nothing_of_the_cache(reruns):
    loaded, caches = reruns.load(decoder(), "cpu"), [noise(1, 2, 40, 32)] * 2
    kept, used = [], []
    for total in range(41, 47):
        _, *caches = loaded(noise(1, 1, 256), *caches, int32(total - 1), np.array(total, np.int32))
        kept.append(caches)
        used.append(loaded.device.memory().in_use)
    # Every length is still held, so a copy would show. The second token makes the room.
    assert used[-1] - used[1] < 2 * 40 * 32 * 4


def test_grouped_query_attention_needs_only_the_primitives(plugbay, devices):
    for each in [
        grouped_query(3, [3, 2], 0, packed=True, pairs=16),
        grouped_query(1, [3, 8], 7, pairs=8, local_window_size=2, sinks=True, softcap=2.0),
    ]:
        graph, inputs = alone(each, "dynamic")
        path = plugbay.folder / "model.onnx"
        path.write_bytes(graph.SerializeToString())
        found = plugbay.run(path, inputs, "--strict", *devices["toy"]).outputs
        for name, wanted in reference(graph, inputs).items():
            np.testing.assert_allclose(found[name], wanted, 1e-5, 1e-5)


def changed(each, index, value):
    each.inputs += [None] * (index + 1 - len(each.inputs))
    each.inputs[index] = value
    return each


def token(**attributes):
    return grouped_query(1, [4], 3, **attributes)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (token(sliding_window_cache=1), "needs a positive local_window_size"),
        (token(sliding_window_cache=1, local_window_size=4), "room for a window of 4 tokens"),
        (token(sliding_window_cache=1, local_window_size=2, bias=(1, 1)), "attention_bias is not"),
        (token(k_quant_type="PER_TENSOR"), "k_quant_type is not supported"),
        (token(outputs=4), "output_qk is not supported"),
        (changed(token(), 14, noise(32)), "q_norm_weight is not supported"),
        (changed(token(), 16, int32(1)), "query_seqlens is not supported"),
        (token(kv_num_heads=3), "must be a multiple of kv_num_heads"),
        (token(local_window_size=0), "local_window_size is 0"),
        (token(do_rotary=1), "do_rotary needs the inputs cos_cache"),
        (changed(token(), 2, None), "key and value go together"),
        (changed(token(), 1, noise(1, 2, 64)), "key must have the shape [1, 1, 64]"),
        (changed(token(), 4, noise(1, 2, 2, 32)), "past_value must have the shape [1, 2, 3, 32]"),
        (changed(token(), 5, int32(4)), "seqlens_k holds 4, but must be from 0 to 3"),
        (changed(token(), 5, int32(-1)), "seqlens_k holds -1"),
        (changed(token(), 5, int32(3, 3)), "seqlens_k must be an int32 for each sequence"),
        (token(total=5), "total_sequence_length is 5, but past_key has only 3"),
        (token(pairs=24), "cos_cache [13, 24] must have"),
        (token(pairs=16, positions=ints(13)[None]), "position 13, but cos_cache has only 13 rows"),
        (changed(token(), 10, noise(1, 1, 1, 3)), "attention_bias must have the shape"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_grouped_query_attention_refuses(check, each, words):
    check.refuses(each, words, OPSET)


def rotary(shape, positions, pairs, **attributes):
    angles = [wave(noise(12, pairs)) for wave in (np.cos, np.sin)]
    return microsoft("RotaryEmbedding", noise(*shape), positions, *angles, **attributes)


def test_rotary_embedding(check):
    each = noise.indices(0, 12, 2, 3)
    uses = [
        rotary((2, 3, 24), each, 4),
        rotary((2, 3, 24), ints(5), 4, interleaved=1),
        rotary((2, 3, 24), each, 6, num_heads=2, scale=1.0),
        rotary((2, 3, 24), each, 2, num_heads=3, rotary_embedding_dim=4, interleaved=1),
        rotary((2, 5, 3, 8), ints(9), 4),
        rotary((2, 5, 3, 8), each, 2, num_heads=5, rotary_embedding_dim=4),
        in_float16(rotary((2, 3, 24), each, 4)),
    ]
    check(uses, OPSET, reference)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (rotary((1, 3, 8), ints(0), 4, scale=2.0), "scale is not supported"),
        (rotary((1, 3, 8), ints(0), 4, is_packed_batching=1), "is_packed_batching is not"),
        (rotary((1, 3, 8), ints(0), 3), "is not made of heads of 6"),
        (rotary((3, 8), ints(0), 4), "input must have 3 or 4 axes"),
        (rotary((1, 3, 8), ints(10), 4), "out of range"),
        (rotary((1, 3, 8), ints(-1), 4), "-1 is out of range"),
        (rotary((1, 3, 8), ints(0, -1, 1)[None], 4), "-1 is out of range"),
        (rotary((2, 3, 8), ints(1, 2)[:, None], 4), "have the shape [2, 3], but has [2, 1]"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_rotary_embedding_refuses(check, each, words):
    check.refuses(each, words, OPSET)


def test_simplified_normalisations(check):
    x, row, skipping = noise(2, 3, 16), noise(16), "SkipSimplifiedLayerNormalization"
    uses = [
        use("SimplifiedLayerNormalization", x, row, epsilon=0.1, stash_type=1),
        use("SimplifiedLayerNormalization", x, row, outputs=2),
        use("SimplifiedLayerNormalization", x, noise(3, 16), axis=1),
        microsoft(skipping, x, noise(2, 3, 16), row),
        microsoft(skipping, x, noise(1, 3, 16), row, noise(16), outputs=4, epsilon=0.1),
        microsoft(skipping, x[0], noise(3, 16), row, outputs=4),
        in_float16(use("SimplifiedLayerNormalization", x * 300, row)),
        in_float16(microsoft(skipping, x * 300, x * 200, row, noise(16))),
    ]
    check(uses, OPSET, reference)
