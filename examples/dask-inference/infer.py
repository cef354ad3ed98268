"""Runs a model over every shard in a bucket, on a Dask cluster."""

import argparse
import sys
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, as_completed

import plugbay


def infer(shard: str, result: str, model: plugbay.Model, files: plugbay.Files) -> int:
    """Runs on a worker, which loads the model once. Gives the number of rows."""
    with files.open(shard, "rb") as file:
        inputs = dict(np.load(file))
    outputs: dict[str, Any] = model.run(inputs)
    # The result appears whole or not at all, so one that exists is finished.
    with files.open(result, "wb") as file:
        np.savez(file, **outputs)
    return len(next(iter(inputs.values())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the URI of an ONNX model")
    parser.add_argument("shards", help="a directory of .npz files, which hold inputs by name")
    parser.add_argument("results", help="a directory for one .npz file of outputs for each shard")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scheduler", help="its address; by default, two local processes work")
    args = parser.parse_args()

    # Dask runs a task on each core, so a task takes one thread.
    runtime = plugbay.Runtime(threads=1)
    files = plugbay.Files(runtime)
    model = plugbay.load(args.model, device=args.device, runtime=runtime)
    files.mkdir(args.results, parents=True)
    done = set(files.list_names(args.results))
    shards = [entry for entry in files.list(args.shards) if entry.name.endswith(".npz")]

    cluster = args.scheduler or LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    failures = 0
    with Client(cluster) as client:
        tasks = {
            client.submit(
                infer, shard.uri, f"{args.results.rstrip('/')}/{shard.name}", model, files
            ): shard.name
            for shard in shards
            if shard.name not in done
        }
        for task in as_completed(tasks):
            if task.status == "finished":
                print(f"{tasks[task]}: {task.result()} rows")
            else:
                print(f"{tasks[task]}: {task.exception()}", file=sys.stderr)
                failures += 1
        if not args.scheduler:
            client.shutdown()
    print(f"{len(tasks) - failures} run, {failures} failed, {len(shards) - len(tasks)} done before")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
