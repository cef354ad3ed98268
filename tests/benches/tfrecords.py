"""Times TensorFlow as it reads one folder of TFRecords through the bridge, and as local files."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import staging
import tensorflow_tools
from command import Plugbay, built

ROUNDS = 15
SHARDS = 8
# A record's size, how many a shard has, and how many shards are read at once.
WORKS = [(200, 25_000, None), (100_000, 320, None), (100_000, 320, 4)]


def measure(
    tf: Any, folder: str, uri: str, size: int, count: int, at_once: int | None
) -> list[tuple[float, float]]:
    """Each round's seconds through the bridge, and without it."""
    import plugbay.tensorflow

    plugbay.tensorflow.register()
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"{folder}/{shard}") as writer:
            for _ in range(count):
                writer.write(bytes([shard]) * size)

    def seconds(root: str) -> float:
        names = [f"{root}/{shard}" for shard in range(SHARDS)]
        records = tf.data.TFRecordDataset(names, num_parallel_reads=at_once)
        start = time.perf_counter()
        total = sum(int(tf.reduce_sum(tf.strings.length(it))) for it in records.batch(count))
        taken = time.perf_counter() - start
        assert total == SHARDS * count * size
        return taken

    rounds = []
    for number in range(1 + ROUNDS):
        taken = {root: seconds(root) for root in (uri, folder)[:: 1 if number % 2 else -1]}
        rounds.append((taken[uri], taken[folder]))
    return rounds[1:]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        user = Plugbay(built("plugbay"), Path(scratch))
        user("install", tensorflow_tools.scaffold(user, "mine"))
        folder = tensorflow_tools.store_of(user, "mine") / "records"
        folder.mkdir(parents=True)
        print("| Records | Shards at once | Bridge | TensorFlow | Ratio |\n|---|---|---|---|---|")
        with tensorflow_tools.session(user.using(PYTHONPATH=str(staging.stage()))) as run:
            for size, count, at_once in WORKS:
                rounds = run(measure, str(folder), "mine:///records", size, count, at_once)
                ratio = statistics.median(ours / theirs for ours, theirs in rounds)
                times = " | ".join(
                    f"{statistics.median(side) * 1e3:.0f} ms" for side in zip(*rounds, strict=True)
                )
                records = f"{SHARDS * count:,} of {size:,} bytes"
                print(f"| {records} | {at_once or 1} | {times} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
