"""Kills the other side of a device at random moments: `kill_scenes.py child|server KILLS`.

It is a program of its own, so that what it holds afterwards is only Plugbay's doing.
"""

import contextlib
import gc
import random
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

import plugbay
from command import Plugbay, built
from servers import Level, eventually, serving

# Each kill finds this much in use on the other side, and in flight.
WEIGHT = (np.arange(1024 * 512) % 7).astype(np.float32).reshape(1024, 512)
X = (np.arange(64 * 1024) % 5).astype(np.float32).reshape(64, 1024)
# Sums of small integers are exact in any order.
PRODUCT = X @ WEIGHT

Victim = Callable[[], contextlib.AbstractContextManager[tuple[str, Callable[[], object]]]]


def work(runtime: plugbay.Runtime, name: str, stages: list[str], killer: threading.Thread) -> None:
    """Goes on until it fails. Whatever it reads must be right."""
    stages.append("opening")
    device = runtime.device(name)
    rounds_left = 20
    while True:
        rounds_left -= not killer.is_alive()
        if rounds_left == 0:
            # A child that dies while no session is open is started again, with no error.
            assert name == "cpu:0"
            stages.append("unharmed")
            kill_children()
        stages.append("eager")
        x, weight = (plugbay.tensor(it, device=device) for it in (X, WEIGHT))
        np.testing.assert_array_equal((x @ weight + 1).numpy(), PRODUCT + 1)
        stages.append("loading")
        model = plugbay.load("product.onnx", device)
        for _ in range(3):
            np.testing.assert_array_equal(model.run(x=X)["y"], PRODUCT)
            stages.append("running")


def kill_children() -> None:
    eventually(psutil.Process().children)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


@contextlib.contextmanager
def child() -> Iterator[tuple[str, Callable[[], object]]]:
    yield "cpu:0", kill_children


@contextlib.contextmanager
def server() -> Iterator[tuple[str, Callable[[], object]]]:
    with serving(Plugbay(built("plugbay"), Path.cwd())) as started:
        yield f"{started.address}/cpu:0", started.process.kill


def main(side: str, kills: int) -> None:
    isolated = [built("libplugbay_plugin_cpu.so")] * (side == "child")
    runtime, moments = plugbay.Runtime(isolated_plugins=isolated), random.Random(0)
    victim: Victim = child if side == "child" else server
    seen: Counter[str] = Counter()

    def kill_some(count: int) -> Level:
        for _ in range(count):
            with victim() as (name, kill):
                stages: list[str] = []
                killer = threading.Timer(moments.uniform(0, 0.25) ** 2, kill)
                killer.start()
                try:
                    work(runtime, name, stages, killer)
                except RuntimeError as error:
                    assert re.search("killed by SIGKILL|server is gone|cannot reach", str(error))
                killer.join()
            seen["unharmed" if "unharmed" in stages else stages[-1]] += 1
        gc.collect()
        return Level.of(psutil.Process())

    before = kill_some(20)
    kill_some(kills)

    def now() -> Level:
        return Level.of(psutil.Process())

    eventually(lambda: now().is_back_to(before, 4 * WEIGHT.nbytes), lambda: (before, now()))
    print(dict(seen), before, now())
    assert len(seen) >= 3 and seen["unharmed"] < seen.total() / 2, "the moments were too much alike"


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
