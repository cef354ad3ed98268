"""Whichever side dies, and whenever, the other gets an error and lets go of all that it held."""

import random
import subprocess
import time
from contextlib import closing

import numpy as np
import pytest

import kill_scenes
from onnx_models import model, node, save
from plugbay import Runtime, tensor
from servers import Level, Relay, eventually, serving

kills = pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])


@pytest.fixture
def product(tmp_path):
    weights = {"w": kill_scenes.WEIGHT}
    built = model([node("MatMul", "x w", "y")], {"x": kill_scenes.X}, ["y"], weights)
    return save(built, tmp_path / "product.onnx")


@kills
@pytest.mark.parametrize("side", ["child", "server"])
def test_a_client_outlives_kills_at_random_moments(python, product, side, count):
    print(python(kill_scenes.__file__, side, count).stdout)


@kills
def test_a_server_outlives_kills_at_random_moments(plugbay, product, count):
    moments = random.Random(0)
    with serving(plugbay) as server:
        device = f"{server.address}/cpu:0"
        command = [plugbay.executable, "run", product, "--device", device, "--random-inputs"]

        def kill_some(count):
            for _ in range(count):
                with subprocess.Popen(
                    [*command, "--repeat=1000000"], env=plugbay.environment()
                ) as it:
                    time.sleep(moments.uniform(0.05, 0.3) ** 2)
                    assert it.poll() is None
                    it.kill()
            outputs = plugbay.run(product, {"x": kill_scenes.X}, "--device", device).outputs
            np.testing.assert_array_equal(outputs["y"], kill_scenes.PRODUCT)
            eventually(lambda: server.sessions() == 0)

        kill_some(10)
        before = Level.of(server.process)
        kill_some(count)
        eventually(
            lambda: Level.of(server.process).is_back_to(before, 2 * kill_scenes.WEIGHT.nbytes),
            lambda: (before, Level.of(server.process)),
        )
        print(before, Level.of(server.process), server.log.read_text().count("has ended"))


def test_when_the_network_parts_the_lease_ends_and_the_client_is_told(plugbay):
    large = np.ones(16 << 20, np.float32)
    with serving(plugbay, "--lease", 2) as server, closing(Relay(server)) as relay:
        idle = tensor([1.0], device=Runtime().device(f"{server.address}/cpu:0"))
        # That starts the threads of the server's pool.
        assert (idle + large[: 1 << 19]).sum().numpy() == 1 << 20
        before = Level.of(server.process)
        held = tensor(large, device=Runtime().device(f"{relay.address}/cpu:0"))
        assert held.sum().numpy() == large.size
        assert Level.of(server.process).resident > before.resident + large.nbytes * 0.9

        relay.is_parted = True
        with pytest.raises(RuntimeError, match=r"the server is gone.*said nothing for 5s"):
            held.sum().numpy()
        eventually(
            lambda: Level.of(server.process).is_back_to(before, large.nbytes // 4),
            lambda: (before, Level.of(server.process)),
        )
        assert server.sessions() == 1
        # Keep-alives have renewed this one's lease, which has by now passed twice.
        assert (idle + 1).numpy() == 2


def test_a_server_that_is_started_again_gives_a_new_device(plugbay):
    runtime, plugbay = Runtime(), plugbay.using(PLUGBAY_GRPC_TOKEN="same")
    with serving(plugbay) as server:
        old = tensor([1.0], device=runtime.device(f"{server.address}/cpu:0")) + 1
    with pytest.raises(RuntimeError, match=r"is lost: .* the server is gone"):
        old.numpy()
    with pytest.raises(RuntimeError, match="is `plugbay serve` running there"):
        runtime.device(old.device.name)
    with serving(plugbay, "--listen", server.authority):
        assert (tensor([2.0], device=runtime.device(old.device.name)) + 1).numpy() == 3
        with pytest.raises(RuntimeError, match="is lost"):
            (old + 1).numpy()


def test_a_new_token_is_found_after_a_restart(plugbay, monkeypatch):
    runtime = Runtime(options={"grpc.token": "grpc://for-another@127.0.0.1:1"})
    with serving(plugbay) as server:
        old = runtime.device(f"{server.address}/cpu:0")
    with pytest.raises(RuntimeError, match="is lost"):
        (tensor([1.0], device=old) + 1).numpy()
    with serving(plugbay, "--listen", server.authority) as server:
        monkeypatch.setenv("PLUGBAY_GRPC_TOKEN", server.address)
        assert (tensor([2.0], device=runtime.device(old.name)) + 1).numpy() == 3
