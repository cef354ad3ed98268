"""A server's devices work wherever a device is named, and cost few round trips."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from command import ROOT, Plugbay, built
from minilm import SENTENCES
from onnx_models import model, node, parse, reference, save
from plugbay import Files, Runtime, Tape, load, parallel, tensor, trace
from servers import Relay, eventually, serving
from stock_client import schema

DIGITS = ROOT / "examples/digits"
X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def server(tmp_path_factory, c_device, frozen):
    plugbay = Plugbay(built("plugbay"), tmp_path_factory.mktemp("server"))
    given = ("--plugin", c_device, "--plugin", frozen["scaled"], "--plugin", frozen["later"])
    with serving(plugbay, *given, "--share", f"digits={DIGITS}") as started:
        yield started


@pytest.fixture
def device(server):
    return Runtime().device(f"{server.address}/cpu:0")


def answers(relay):
    """How many calls the server has answered. A client waits for nothing else."""
    replies = map(schema().Reply.FromString, relay.messages())
    return sum(reply.call != 0 and reply.more == 0 for reply in replies)


def test_weights_cross_once_and_a_run_is_one_round_trip(server, minilm):
    with closing(Relay(server)) as relay:
        encoder = load(minilm.model, f"{relay.address}/cpu:0", runtime=Runtime())
        for texts in (SENTENCES[:1], SENTENCES[:1], SENTENCES[2:5]):
            inputs, before = minilm.inputs(texts, 128), answers(relay)
            ((name, expected),) = reference(minilm.model, inputs).items()
            np.testing.assert_allclose(encoder.run(inputs)[name], expected, 0, 1e-4, strict=True)
        assert answers(relay) == before + 1
        assert 0.9 < len(relay.sent) / minilm.model.stat().st_size < 1.01


def test_a_thousand_ops_and_a_read_are_one_round_trip(server):
    with closing(Relay(server)) as relay:
        x = tensor(X, device=Runtime().device(f"{relay.address}/cpu:0"))
        before, got, want = answers(relay), x, X
        for step in range(250):
            got, want = (-(got + step) * 1 - x), (-(want + step) * 1 - X)
        np.testing.assert_array_equal(got.numpy(), want, strict=True)
        assert answers(relay) == before + 1


def test_dropping_a_model_waits_for_no_reply(server):
    with closing(Relay(server)) as relay:
        large = tensor(
            np.ones(1 << 22, np.float32), device=Runtime().device(f"{relay.address}/cpu:0")
        )
        large.to("cpu") + 1
        function = trace(lambda x: x + 1, {"x": large}, device=large.device)
        function(large)
        before = answers(relay)
        del function
        assert large.max().numpy() == 1 and answers(relay) == before + 1


def test_outputs_that_are_fed_back_stay_on_the_server(server):
    text = "g (float[n] cache, float[1] new) => (float[m] grown, float top) {"
    text += "grown = Concat<axis=0>(cache, new) top = ReduceMax<keepdims=0>(grown) }"
    with closing(Relay(server)) as relay:
        step = load(parse(text).SerializeToString(), f"{relay.address}/cpu:0", runtime=Runtime())
        cache, _ = step(np.zeros(1 << 18, np.float32), [0.0])
        sent, received, before = len(relay.sent), len(relay.received), answers(relay)
        for token in range(1, 21):
            cache, top = step(cache, [float(token)])
            assert top.numpy() == token
        assert len(relay.sent) - sent + len(relay.received) - received < 1 << 16
        assert answers(relay) - before <= 21
        np.testing.assert_array_equal(cache.numpy()[-20:], np.arange(1, 21))


@pytest.mark.parametrize("name", ["cpu:0", "toy:0", "later:0"])
def test_the_command_runs_a_model_that_has_the_servers_own_op(plugbay, server, name):
    scaled = node("ScaledAdd", "x y", "z", domain="com.example.scaled", alpha=3.0)
    path = save(model([node("Neg", "x", "y"), scaled], {"x": X}, ["z"]), plugbay.folder / "m.onnx")
    outcome = plugbay.run(path, {"x": X}, "--device", f"{server.address}/{name}", "--explain")
    np.testing.assert_array_equal(outcome.outputs["z"], 2 * X, strict=True)
    assert outcome.report["device"] == f"grpc://{server.authority}/{name}"
    assert [it["op"] for it in outcome.report["nodes"]] == ["Neg", "com.example.scaled.ScaledAdd"]


def test_strict_and_inspect_know_what_would_fall_back_there(plugbay, server):
    built = model([node("Det", "x", "y")], {"x": (np.float32, [2, 2])}, ["y"])
    path, toy = save(built, plugbay.folder / "m.onnx"), f"--device={server.address}/toy:0"
    assert "Det" in plugbay.fails("run", path, toy, "--random-inputs", "--strict")
    assert "fallback" in plugbay("inspect", path, toy).stdout


def test_a_tape_and_a_traced_function(device):
    x = tensor(X, device=device)
    with Tape() as tape:
        tape.watch(x)
        loss = (x[1:].T @ x[1:]).sum()
    wanted = np.vstack([np.zeros(3), np.repeat(2 * X[1:].sum(1, keepdims=True), 3, 1)])
    np.testing.assert_array_equal(tape.gradient(loss, x).numpy(), wanted)
    doubled = trace(lambda y: y * 2 + x, {"y": x}, device=device)
    np.testing.assert_array_equal(doubled(x).numpy(), 3 * X)


def test_bad_data_spoils_only_what_depends_on_it(device):
    x = tensor(X, device=device)
    bad, good = (device.call("Gather", x, tensor([at], device=device)) + 1 for at in (9, 1))
    with pytest.raises(IndexError, match="Gather"):
        bad.numpy()
    np.testing.assert_array_equal(good.numpy(), X[1:2] + 1)


def test_a_failed_append_leaves_the_cache_that_it_was_given(device):
    """The seed makes this model go op by op."""
    text = """g (float[n] cache, int64[1] at) => (float[m] grown, float[1] noise) {
        table = Constant<value_floats=[1.0]>() new = Gather(table, at)
        grown = Concat<axis=0>(cache, new) noise = RandomUniformLike<seed=1.0>(table) }"""
    step, cache = load(parse(text).SerializeToString(), device), np.ones(5000, np.float32)
    for _ in range(5):
        cache, _ = step(cache, [0])
    with pytest.raises(IndexError):
        step(cache, [9])[0].numpy()
    assert cache.numpy().sum() == 5005


def test_an_attribute_keeps_all_its_digits_for_float64(device):
    def leaky(x):
        return x.device.call("LeakyRelu", x.astype("float64"), alpha=0.1)

    assert trace(leaky, {"x": X}, device=device)(-X).numpy()[0, 1] == -0.1


def test_too_many_tensors_are_an_error_that_loses_none(plugbay):
    with serving(plugbay, "--session-memory", "1MiB") as server:
        kept = [tensor(X, device=Runtime().device(f"{server.address}/cpu:0"))]
        with pytest.raises(MemoryError, match="no more tensors"):
            kept.extend(kept[0] + 1 for _ in range(10_000))
        np.testing.assert_array_equal(kept[-1].numpy(), X + 1)


def test_a_parallel_device_spans_a_server_and_this_machine(server, device):
    runtime = device.runtime
    both = parallel([device, runtime.device(f"{server.address}/toy:0"), runtime.device("cpu")])
    parts = (both.shard(tensor(X, device=device)) * 2).unpack()
    np.testing.assert_array_equal(np.vstack([part.numpy() for part in parts]), 2 * X)


def test_training_over_two_servers_gives_the_local_losses(plugbay, server, tmp_path):
    train, first = Plugbay(built("train-digits"), tmp_path), ("--steps", 100, "--log-every", 1)
    with serving(plugbay) as second:
        got = train(*first, *(f"--device={it.address}/cpu:0" for it in (server, second))).stdout
    assert got == train(*first, "--device=cpu:0", "--device=cpu:0").stdout
    assert got.count("loss") == 100


def test_several_clients_and_threads_run_at_once(server, device):
    images = np.load(DIGITS / "images.npy")

    def client(number):
        own = device if number % 2 else Runtime().device(f"{server.address}/cpu:0")
        digits = load(DIGITS / "model.onnx", own)
        for turn in range(50):
            assert digits.run(images[[(turn + number) % 10]])["digit"] == (turn + number) % 10

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))


def test_what_a_client_drops_is_freed(plugbay):
    with serving(plugbay, "--session-memory", "16MiB", "--sessions", 1) as server:
        for _ in range(3):
            device = Runtime().device(f"{server.address}/cpu:0")
            for value in range(20):
                assert (
                    tensor(np.full(1 << 20, value, np.int32), device=device).max().numpy() == value
                )
            with pytest.raises(MemoryError, match="--sessions allows"):
                Runtime().device(f"{server.address}/cpu:0")
            del device
        eventually(lambda: server.sessions() == 0)


def test_a_shared_folder_can_be_read_and_a_model_loaded_from_it(plugbay, server):
    files, share = Files(Runtime()), f"{server.address}/digits"
    assert files.list_names(share) == sorted(it.name for it in DIGITS.iterdir())
    assert files.read(f"{share}/model.onnx") == (DIGITS / "model.onnx").read_bytes()
    images = {"images": np.load(DIGITS / "images.npy")}
    assert list(plugbay.run(f"{share}/model.onnx", images).outputs["digit"]) == list(range(10))


def test_a_pickle_has_no_token_and_takes_it_from_the_environment(python, server, device):
    shared = load(f"{server.address}/digits/model.onnx", device)
    optioned = Runtime(options={"grpc.token": server.token}).device(device.name)
    things = [tensor(X, device=device), load(DIGITS / "model.onnx", optioned), shared, device]
    assert server.token not in repr(things) and server.token.encode() not in pickle.dumps(things)
    (python.folder / "sent").write_bytes(pickle.dumps(things[:2]))
    script = "import pickle; x, model = pickle.load(open('sent', 'rb'))\n"
    script += "print((x + 1).numpy().sum(), model.run([[[0] * 8] * 8])['digit'].shape)"
    assert "PLUGBAY_GRPC_TOKEN" in python.attempt("-c", script).stderr
    assert python.using(PLUGBAY_GRPC_TOKEN=server.token)("-c", script).stdout == "78.0 (1,)\n"


def test_a_forked_client_gets_its_own_session(python, server):
    script = f"""
import os, plugbay
x = plugbay.tensor([1.0], device="{server.address}/cpu:0")
if os.fork() == 0:
    raise SystemExit(int((plugbay.tensor([2.0], device=x.device.name) + 1).numpy()[0] != 3))
assert os.wait()[1] == 0 and (x + 1).numpy() == 2
"""
    python("-c", script)
