"""The steps of the GPU bundle that ask whether results are right."""

import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from job import BUNDLE, DEVICE, PLUGBAY, Job, cores, execute

PLUGIN = BUNDLE / "bin/libplugbay_plugin_cuda.so"


def compare(job: Job, folder: Path, name: str, under: Sequence[str] = ()) -> None:
    """Runs the folder's model on each set of its inputs, and reports the worst error."""
    with job.attempt(name):
        errors = []
        for inputs in sorted(folder.glob("inputs-*.npz")):
            output = job.work / f"{job.step} {name}.npz"
            files = (folder / "model.onnx", "--input", inputs, "--output", output)
            execute(*under, PLUGBAY, "run", *files, "--device", DEVICE, "--strict")
            wanted = np.load(inputs.with_name(inputs.name.replace("inputs", "expected")))
            y, expected, tolerance = np.load(output)["y"], wanted["y"], float(wanted["tolerance"])
            if y.shape != expected.shape:
                raise ValueError(f"the shape is {y.shape}, not {expected.shape}")
            errors.append(abs(y - expected).max() / abs(expected).max())
        # Unlike Python's, NumPy's maximum keeps a NaN.
        error = float(np.max(errors))
        status = "ok" if error <= tolerance else "FAILED"
        job.report(name, status, f"error {error:.1e}, at most {tolerance:.1e}")


def compare_all(job: Job, parent: Path, at_once: int = 4) -> None:
    folders = sorted(path.parent for path in parent.glob("*/expected-0.npz"))
    if not folders:
        raise FileNotFoundError(f"there are no models in {parent}")
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda folder: compare(job, folder, folder.name), folders))


def device(job: Job) -> None:
    """Names the GPU, and compiles every kernel, so that no later step pays for that."""
    print(listing := execute(PLUGBAY, "devices"))
    model = (BUNDLE / "small/cnn-f32/model.onnx", "--random-inputs")
    execute(PLUGBAY, "run", *model, "--device", DEVICE, "--option", "cuda.precompile=true")
    line = next(line for line in listing.splitlines() if DEVICE in line)
    job.report("GPU", "ok", " ".join(line.split()))


def check(job: Job) -> None:
    # With -v the log has each case as it ends, which survives the deadline.
    command = [str(PLUGBAY), "check", "-v", str(PLUGIN), "--junit", str(job.output / "check.xml")]
    # Each job has a context of its own, which takes about half a GiB.
    command += ["--jobs", str(min(cores(), 12))]
    command += ["--case", "device/cuda/open-each", "--case", "kernel/cuda/Softmax"] * job.rehearsal
    status = subprocess.run(command, check=False).returncode
    if not (job.output / "check.xml").exists():
        raise RuntimeError(f"status {status} and no report; the log says why")
    totals = ElementTree.parse(job.output / "check.xml").getroot()[0].attrib
    cases, failed, skipped = (int(totals[key]) for key in ("tests", "failures", "skipped"))
    # With no device, every case is skipped.
    passed = status == 0 and skipped < cases / 2
    result = f"{cases - failed - skipped} passed, {failed} failed, {skipped} skipped"
    job.report("plugbay check", "ok" if passed else "FAILED", result)


def small(job: Job) -> None:
    compare_all(job, BUNDLE / "small")


def sanitizer(job: Job) -> None:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if not program:
        return job.report("compute-sanitizer", "skipped", "it is not installed")
    with ThreadPoolExecutor(6) as pool:
        for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
            for case in ("encoder-f32", "decoder-f16", "cnn-bf16"):
                under = [program, "--tool", tool, "--error-exitcode", "9"]
                pool.submit(compare, job, BUNDLE / "small" / case, f"{tool} {case}", under)


def large(job: Job) -> None:
    """Tensors of over 2^32 elements. One run takes up to 26 GiB."""
    compare_all(job, BUNDLE / ("large-rehearsal" if job.rehearsal else "large"), at_once=1)


def models(job: Job) -> None:
    compare_all(job, job.work / "exported")
