"""A seed fixes a sequence of draws, which a model goes through as its node is reached."""

import threading

import numpy as np
import pytest

import onnx_models as models
import plugbay as pb
from ort import onnxruntime

X = np.full((4, 16), 0.5, np.float32)
NODES = {
    "RandomUniform": "RandomUniform<shape = [4, 16], seed = 3.0>()",
    "RandomNormal": "RandomNormal<shape = [4, 16], seed = 3.0>()",
    "RandomUniformLike": "RandomUniformLike<seed = 3.0>(x)",
    "RandomNormalLike": "RandomNormalLike<seed = 3.0>(x)",
    "Bernoulli": "Bernoulli<seed = 3.0>(x)",
    "Multinomial": "Multinomial<sample_size = 16, seed = 3.0>(x)",
    "Dropout": "Dropout<seed = 3>(x, half, yes)",
}
START = "g (float[4, 16] x) => (float[] y) <float half = {0.5}, bool yes = {1}, int64 three = {3}>"


def drawing(op):
    return f"{{ drawn = {NODES[op]} y = Cast<to = 1>(drawn) }}"


def looping(op):
    return f"""{{ y = Loop(three, yes) <body = turn (int64 i, bool go) => (bool on, float[4, 16] z)
        {{ on = Identity(go) drawn = {NODES[op]} z = Cast<to = 1>(drawn) }}> }}"""


@pytest.fixture
def saved(tmp_path):
    def save(body, name="model"):
        graph = models.parse(f"{START} {body}")
        graph.graph.output[0].type.tensor_type.ClearField("shape")
        return models.save(graph, tmp_path / f"{name}.onnx")

    return save


def runs(model, count):
    return [model.run(X)["y"].tobytes() for _ in range(count)]


def pattern(draws):
    """Which draws equal which."""
    return [draws.index(draw) for draw in draws]


@pytest.mark.parametrize("op", NODES)
def test_each_run_and_turn_draws_anew_and_each_load_starts_again(saved, op):
    def theirs(path, count):
        session = onnxruntime.InferenceSession(path)
        return [session.run(None, {"x": X})[0].tobytes() for _ in range(count)]

    def turns(draws):
        return [turn.tobytes() for run in draws for turn in np.frombuffer(run).reshape(3, -1)]

    plain, loop = saved(drawing(op)), saved(looping(op), "loop")
    ours = runs(pb.load(plain), 6) + runs(pb.load(plain), 3) + turns(runs(pb.load(loop), 2))
    peers = theirs(plain, 6) + theirs(plain, 3) + turns(theirs(loop, 2))
    assert pattern(ours) == pattern(peers) == [*range(6), *range(3), *range(6)]


def test_the_keys_of_a_sequence_are_as_documented(saved):
    model, first = pb.load(saved(drawing("RandomUniform"))), int(np.float32(3).view(np.uint32))
    for draw in range(4):
        words = np.random.Philox(key=(first + draw * 0x9E3779B97F4A7C15) % 2**64).random_raw(X.size)
        np.testing.assert_array_equal(model.run(X)["y"].ravel(), (words >> 40) / 2**24)


def test_threads_share_one_sequence(saved):
    path, found = saved(drawing("RandomNormal")), []
    model = pb.load(path)
    threads = [threading.Thread(target=lambda: found.extend(runs(model, 50))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == sorted(runs(pb.load(path), 200))
    assert len(set(found)) == 200


def test_each_call_of_a_function_has_its_own_sequence(saved):
    path = saved(
        """{ a = local.noise(x) b = local.noise(x) y = Concat<axis = 0>(a, b) }
        function noise (x) => (y) { y = RandomUniformLike<seed = 3.0>(x) }"""
    )
    wanted = runs(pb.load(saved(drawing("RandomUniformLike"), "plain")), 3)
    assert runs(pb.load(path), 3) == [draw * 2 for draw in wanted]
    assert len(set(wanted)) == 3


def dropout(x):
    return x.apply("Dropout", np.float32(0.5), pb.tensor(True), seed=3)


@pytest.mark.parametrize("source", ["loaded", "in a loop", "traced"])
def test_tapes_plans_and_new_weights_go_on_with_one_sequence(saved, source):
    def fresh():
        if source == "traced":
            return pb.trace(dropout, {"x": X}, "y")
        body = drawing if source == "loaded" else looping
        return pb.load(saved(body("Dropout"), source))

    wanted, model, x, found = runs(fresh(), 6), fresh(), pb.tensor(X), []
    for _ in range(2):
        with pb.Tape(x) as tape:
            y = model(x)
        kept = y.numpy().reshape(-1, *X.shape).sum(0)
        np.testing.assert_array_equal(tape.gradient(y, x), kept / X)
        found += [y.numpy().tobytes(), *runs(model, 1), *runs(model.with_weights({}), 1)]
    assert found == wanted
    assert len(set(found)) == 6


def test_each_device_starts_the_sequence_and_verifying_takes_nothing_from_it(
    saved, queue_runtime, plugbay
):
    path, runtime = saved(looping("Dropout")), queue_runtime()
    model = pb.load(path, runtime=runtime)
    wanted = runs(model, 3)
    assert runs(model.to(pb.Inspector(verify=True).wrap(model.device)), 3) == wanted
    with pytest.warns(pb.FallbackWarning):
        assert runs(model.to("queue"), 3) == wanted
    assert plugbay.run(path, {"x": X}, "--verify").outputs["y"].tobytes() == wanted[0]


def test_an_eager_call_always_gives_the_first_draw(saved):
    first = runs(pb.load(saved(drawing("Dropout"))), 2)[0]
    x = pb.tensor(X)
    with pb.Tape(x):
        taped = dropout(x)
    assert [y.numpy().tobytes() for y in (dropout(x), taped, dropout(x))] == [first] * 3
