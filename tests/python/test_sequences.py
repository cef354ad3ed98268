"""Sequences and optionals inside a graph, resolved while planning or kept in the run."""

import numpy as np
import pytest

from onnx_models import parse, save

X = np.random.default_rng(0).standard_normal((5, 3), np.float32)

NUMBERS = "int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}"


@pytest.mark.parametrize("rows", ["5", "n"])
@pytest.mark.parametrize(
    "split", ["<keepdims = 0>(x)", "(x)", "(x, two)", "(x, lengths)", "<axis = -1>(x)"]
)
def test_a_tensor_is_split_edited_and_joined(agrees_everywhere, rows, split):
    model = parse(f"""
    g (float[{rows}, 3] x) => (y, int64 count, picked)
      <{NUMBERS}, int64[3] lengths = {{1, 0, 4}}> {{
        parts = SplitToSequence{split}
        end = SequenceAt(parts, last)
        picked = Neg(end)
        longer = SequenceInsert(parts, picked, one)
        longest = SequenceInsert(longer, end)
        shorter = SequenceErase(longest, zero)
        shortest = SequenceErase(shorter)
        count = SequenceLength(shortest)
        y = ConcatFromSequence<axis = 0>(shortest)
    }}""")
    routes = agrees_everywhere(model, {"x": X})
    assert routes[2] == ("Neg", "kernel")
    assert (routes[1] == ("SequenceAt", "folded")) == (
        rows == "5" or "lengths" in split or "-1" in split
    )


def test_a_long_sequence_is_joined_in_order(agrees_everywhere):
    model = parse("""
    g (float[n, 3] x) => (y, z) {
        rows = SplitToSequence<keepdims = 0>(x)
        y = ConcatFromSequence<axis = 0>(rows)
        z = ConcatFromSequence<axis = 1, new_axis = 1>(rows)
    }""")
    x = np.arange(7500, dtype=np.float32).reshape(-1, 3)
    agrees_everywhere(model, {"x": x}, {"y": x.ravel(), "z": x.T})


@pytest.mark.parametrize("joining", ["axis = 0", "axis = -1, new_axis = 1"])
def test_a_loop_builds_a_sequence_and_leaves_earlier_ones_alone(agrees_everywhere, joining):
    model = parse(f"""
    g (float[n, 3] x) => (y, z, int64 before) {{
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        built = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float) s)
                                               => (bool d, seq(float) longer) {{
            d = Identity(c)
            row = SequenceAt(rows, i)
            power = Exp(row)
            longer = SequenceInsert(s, power)
        }}>
        mapped = SequenceMap(built, x) <body = m (float[3] row, float[n, 3] whole)
                                                 => (float[n, 3] sum) {{
            sum = Add(row, whole)
        }}>
        branched = SequenceErase(built)
        before = SequenceLength(built)
        y = ConcatFromSequence<{joining}>(branched)
        z = ConcatFromSequence<{joining}>(mapped)
    }}""")
    agrees_everywhere(model, {"x": X})


@pytest.mark.parametrize("present", [True, False])
def test_an_optional_that_a_branch_may_leave_empty(agrees_everywhere, present):
    model = parse("""
    g (bool c, float[5, 3] x) => (float[5, 3] y, bool has) {
        maybe = If(c) <
            then_branch = a () => (optional(float[5, 3]) r) { e = Exp(x) r = Optional(e) },
            else_branch = b () => (optional(float[5, 3]) r) { r = Optional<type = float[5, 3]>() }>
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = a () => (r) { v = OptionalGetElement(maybe) r = Add(v, x) },
                     else_branch = b () => (r) { r = Neg(x) }>
    }""")
    assert ("Add", "kernel") in agrees_everywhere(model, {"c": np.array(present), "x": X})


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = SequenceAt(s, two)", "position 2 is out of range for 1 tensors"),
        ("t = SequenceErase(s) y = ConcatFromSequence<axis = 0>(t)", "its input is empty"),
        ("y = Relu(s)", "takes a tensor, but was given a sequence"),
        ("y = SequenceAt(x, zero)", "takes a sequence, but was given a tensor"),
        ("y = Identity(s)", 'the output "y" is a sequence'),
        ("t = SplitToSequence(x, zero) y = SequenceLength(t)", "into parts of 0"),
        ("o = Optional<type = float>() y = OptionalGetElement(o)", "the optional is empty"),
    ],
)
@pytest.mark.parametrize("rows", ["1", "n"])
def test_a_wrong_use_is_refused_with_its_cause(plugbay, nodes, words, rows):
    model = parse(f"g (float[{rows}, 3] x) => (y) <{NUMBERS}> {{ s = SplitToSequence(x) {nodes} }}")
    assert words in plugbay.fails("run", save(model, plugbay.folder / "m.onnx"), "--random-inputs")
