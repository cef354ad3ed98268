"""Runs a model until it has a schedule and is replayed, and holds each run to an answer."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from command import ROOT, Arrays, built

# The first works out each step and the second has a schedule. The others are replayed.
RUNS = 4


def build_deferred(folder: Path) -> Path:
    """The double that defers, records and replays every kernel of the cpu plugin."""
    library = folder / "libdeferred.so"
    flags = ["-std=c99", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    source, include = ROOT / "tests/fixtures/c/deferred.c", ROOT / "plugin-api/include"
    subprocess.run(["gcc", *flags, "-I", include, source, "-o", library, "-ldl"], check=True)
    return library


@dataclass(frozen=True)
class Reruns:
    """A runtime with `cpu:0`, `deferred:0` and a `queue:0` that records."""

    runtime: Any
    journal: Path

    @staticmethod
    def on(deferred: Path) -> "Reruns":
        import plugbay

        journal = deferred.with_name("replays")
        journal.touch()
        options = {
            "deferred.cpu": str(built("libplugbay_plugin_cpu.so")),
            "deferred.journal": str(journal),
            "queue.kernels": "all",
            "queue.record": "on",
            "queue.delay_us": "0",
        }
        plugins = [deferred, built("libplugbay_fixture_queue.so")]
        return Reruns(plugbay.Runtime(plugins=plugins, options=options, discover=False), journal)

    def replays(self) -> int:
        """How many `deferred:0` has had."""
        return self.journal.stat().st_size

    def load(self, model: onnx.ModelProto, device: str) -> Any:
        import plugbay

        return plugbay.load(model.SerializeToString(), device, runtime=self.runtime)

    def __call__(
        self, model: onnx.ModelProto, inputs: Arrays, *devices: str
    ) -> Iterator[tuple[str, dict[str, NDArray[Any]]]]:
        """Each run's outputs, after words that say which run it was."""
        for device in devices or ("cpu", "deferred", "queue"):
            loaded = self.load(model, device)
            for run in range(RUNS):
                yield f"in run {run} on {device}", loaded.run(dict(inputs))
