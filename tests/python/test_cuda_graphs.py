"""The cuda plugin replays a run that returns as a CUDA graph, on the doubles."""

import numpy as np
import pytest

import small_models
from cuda_runs import run_each
from onnx_models import model, node, reference

RUNS = 5


def varied(case, run):
    """The case's inputs, in another order along their last axis."""
    return {name: np.roll(x, run, -1) for name, x in case.inputs.items()}


def same(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one["y"], other["y"], strict=True)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("kind", small_models.KINDS)
def test_a_replay_gives_the_bits_that_launches_do(on_doubles, kind, dtype):
    case = small_models.case(kind, dtype)
    inputs = [varied(case, run) for run in reversed(range(RUNS))]
    replayed = run_each(on_doubles, case.model, inputs)
    launched = run_each(on_doubles, case.model, inputs, {"cuda.graphs": "false"})
    assert replayed.counts["cuGraphLaunch"] >= RUNS - 2
    assert launched.counts["cuStreamBeginCapture_v2"] == 0
    same(replayed.outputs, launched.outputs)
    assert case.error(replayed.outputs[-1]) <= case.tolerance < case.error(replayed.outputs[-2])


@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"]
)
def test_a_capture_that_fails_costs_nothing_and_is_not_tried_again(on_doubles, call):
    case = small_models.case("encoder", "f32")
    failing = on_doubles.using(CUDA_DOUBLE_FAIL=f"{call}:*")
    runs = run_each(failing, case.model, [case.inputs] * RUNS)
    assert max(map(case.error, runs.outputs)) <= case.tolerance
    assert runs.counts["cuGraphLaunch"] == 0 and runs.counts[f"failed {call}"] == 1


@pytest.mark.parametrize(
    "card", [{"CUDA_DOUBLE_DEVICES": "80"}, {"CUDA_DOUBLE_DEVICES": "75"}], ids=["sm_80", "sm_75"]
)
def test_a_card_without_early_launches_replays_too(on_doubles, card):
    case = small_models.case("encoder", "f16")
    runs = run_each(on_doubles.using(card), case.model, [case.inputs] * 3)
    assert runs.counts["cuGraphLaunch"] and max(map(case.error, runs.outputs)) <= case.tolerance


# With enough launches to be worth recording.
LOOKUP = model(
    [node("Gather", "x i", "y0"), *(node("MatMul", f"y{n} w", f"y{n + 1}") for n in range(16))],
    {"x": ("f4", [4, 3]), "i": ("i8", [4])},
    ["y16"],
    {"w": np.eye(3, dtype="f4")[[1, 2, 0]]},
)


def test_a_replay_reports_a_bad_index(on_doubles):
    good = {"x": np.eye(4, 3, dtype="f4"), "i": np.array([3, 0, 1, 1])}
    runs = run_each(on_doubles, LOOKUP, [good] * RUNS)
    assert runs.counts["cuGraphLaunch"]
    np.testing.assert_array_equal(runs.outputs[-1]["y16"], reference(LOOKUP, good)["y16"])
    with pytest.raises(AssertionError, match="index"):
        run_each(on_doubles, LOOKUP, [good] * RUNS + [good | {"i": np.array([0, 0, 4, 0])}])
    (on_doubles.folder / "cuda-report").unlink()


@pytest.mark.parametrize("kind", ["encoder", "cnn"])
def test_a_replay_makes_as_few_calls_of_the_driver_however_deep_the_model(on_doubles, kind):
    def one_more_run(layers):
        case = small_models.case(kind, "f16", layers)
        fewer, more = (run_each(on_doubles, case.model, [case.inputs] * n).counts for n in (4, 5))
        return more - fewer

    shallow, deep = one_more_run(1), one_more_run(3)
    assert deep["launches"] > shallow["launches"] and deep["cuGraphLaunch"] == 1
    assert deep["calls of the driver"] == shallow["calls of the driver"]
