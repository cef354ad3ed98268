"""Times the cpu plugin in a child process and on a loopback server, beside the same in this one."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import staging
from command import Plugbay, built
from minilm import PASSAGE, fetch
from servers import Relay, serving

sys.path.insert(0, str(staging.stage()))
import plugbay

ROUNDS = 15
# Seconds that the relay adds to each round trip.
DELAY = 0.010
Work = Callable[[], object]


def timed(work: Work, repeat: int) -> float:
    """The median in seconds, after a pause in which another process's threads stop spinning."""
    time.sleep(0.02)
    marks = [time.perf_counter()]
    for _ in range(repeat + 1):
        work()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)[1:]))


def in_turn(works: Sequence[Work], repeat: int) -> list[list[float]]:
    return [[timed(work, repeat) for work in works] for _ in range(ROUNDS)]


def chain(x: plugbay.Tensor) -> object:
    """A thousand ops, and a read."""
    y = x
    for _ in range(1000):
        y = y + x
    return y.numpy()


def main() -> None:
    minilm, library = fetch(), built("libplugbay_plugin_cpu.so")
    large = np.ones(16 << 20, np.float32)

    def encoding(tokens: int, device: plugbay.Device) -> Work:
        return partial(plugbay.load(minilm.model, device).run, minilm.inputs([PASSAGE], tokens))

    def adding(device: plugbay.Device) -> Work:
        return partial(chain, plugbay.tensor(np.ones(16, np.float32), device=device))

    def moving(device: plugbay.Device) -> Work:
        return lambda: (-plugbay.tensor(large, device=device)).numpy()

    rows: dict[str, tuple[Callable[[plugbay.Device], Work], int]] = {
        "MiniLM 1 x 128": (partial(encoding, 128), 9),
        "MiniLM 1 x 16": (partial(encoding, 16), 25),
        "1,000 small eager ops and a read": (adding, 5),
        "64 MiB up, negated and down": (moving, 2),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Plugbay(built("plugbay"), Path(folder))) as server,
        closing(Relay(server)) as near,
        closing(Relay(server, DELAY)) as far,
    ):
        here = plugbay.Runtime(plugins=[library, built("libplugbay_plugin_grpc.so")])
        child = plugbay.Runtime(isolated_plugins=[library]).device("cpu:0")
        devices = [here.device("cpu:0"), child, here.device(f"{server.address}/cpu:0")]
        print("| Work | In this process | In a child | Over loopback |\n|---|---|---|---|")
        for name, (make, repeat) in rows.items():
            rounds = in_turn([make(device) for device in devices], repeat)
            ratios = [statistics.median(it[way] / it[0] for it in rounds) for way in (1, 2)]
            own = statistics.median(it[0] for it in rounds) * 1e3
            print(f"| {name} | {own:.1f} ms | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)

        devices = [here.device(f"{relay.address}/cpu:0") for relay in (near, far)]
        print("\n| Work | Round trips |\n|---|---|")
        for name, (make, repeat) in list(rows.items())[:3]:
            rounds = in_turn([make(device) for device in devices], repeat)
            trips = statistics.median(slow - quick for quick, slow in rounds) / DELAY
            print(f"| {name} | {trips:.2f} |", flush=True)


if __name__ == "__main__":
    main()
