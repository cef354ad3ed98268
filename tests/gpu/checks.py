"""The steps of the GPU bundle that ask whether results are right."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from job import BUNDLE, DEVICE, PLUGBAY, Job, cores, execute

PLUGIN = BUNDLE / "bin/libplugbay_plugin_cuda.so"
SMALL_MODEL = (str(BUNDLE / "small/cnn-f32/model.onnx"), "--random-inputs")
# The error that a float32 model may have under `--precision`, as a share of its largest output: the
# 30 roundings that an export in float16 is allowed. Errors of either sign add up as a square root,
# so the 200 or so roundings of weights and activations along BERT-base come to about 14.
NARROWED = {"float16": 30 * 2.0**-11, "bfloat16": 30 * 2.0**-8}


def compare(
    job: Job, folder: Path, name: str, under: Sequence[str] = (), precision: str = "float32"
) -> None:
    """Runs the folder's model on each set of its inputs, and reports the worst error."""
    with job.attempt(name):
        errors = []
        for inputs in sorted(folder.glob("inputs-*.npz")):
            output = job.work / f"{job.step} {name}.npz"
            files = (folder / "model.onnx", "--input", inputs, "--output", output)
            options = ("--device", DEVICE, "--strict", "--precision", precision, "--json")
            printed = execute(*under, PLUGBAY, "run", *files, *options)
            if precision in NARROWED and not json.loads(printed)["narrowed_nodes"]:
                raise ValueError(f"no node ran in {precision}")
            wanted = np.load(inputs.with_name(inputs.name.replace("inputs", "expected")))
            y, expected, tolerance = np.load(output)["y"], wanted["y"], float(wanted["tolerance"])
            tolerance = NARROWED.get(precision, tolerance)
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


def libraries() -> dict[str, tuple[str, Path]]:
    """The version and the file of NVRTC and of cuBLASLt, as the plugin chooses them."""
    command = [str(PLUGBAY), "run", "-v", *SMALL_MODEL, "--device", DEVICE]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = re.findall(r"uses (\w+) (\S+) at (.+)", log)
    return {title: (version, Path(file)) for title, version, file in found}


def device(job: Job) -> None:
    """Names the GPU, and compiles every kernel, so that no later step pays for that."""
    print(listing := execute(PLUGBAY, "devices"))
    execute(PLUGBAY, "run", *SMALL_MODEL, "--device", DEVICE, "--option", "cuda.precompile=true")
    line = next(line for line in listing.splitlines() if DEVICE in line)
    versions = [f"{title} {version}" for title, (version, _) in libraries().items()]
    job.report("GPU", "ok", "; ".join([" ".join(line.split()), *versions]))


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


def marking(job: Job) -> list[str]:
    """The start of a command in which the plugin reaches cuBLASLt through marking.c."""
    found, folder = libraries(), job.work / "marking"
    nvrtc, blas = found["NVRTC"][1], found["cuBLASLt"][1]
    folder.mkdir()
    shutil.copy(BUNDLE / "bin/libmarking.so", folder / blas.name)
    (folder / "libcublasLt-real.so").symlink_to(blas)
    folders = [str(folder), os.environ.get("PLUGBAY_CUDA_LIBRARIES", str(nvrtc.parent))]
    return ["env", f"PLUGBAY_CUDA_LIBRARIES={':'.join(folders)}"]


def planted_read(job: Job, under: Sequence[str]) -> None:
    """With the products left out, initcheck must report the kernel that reads their sums."""
    model = (BUNDLE / "small/cnn-bf16/model.onnx", "--random-inputs", "--device", DEVICE)
    command = ["env", "SKIP_PRODUCTS=1", *under, str(PLUGBAY), "run", *map(str, model)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    print(done.stdout[:1000], done.stderr, sep="\n", flush=True)
    is_caught = done.returncode == 9 and re.search("Uninitialized.*\n.* at finish_", done.stdout)
    status, result = ("ok", "caught") if is_caught else ("FAILED", "it went unseen")
    job.report("initcheck planted read", status, result)


def sanitizer(job: Job) -> None:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if not program:
        return job.report("compute-sanitizer", "skipped", "it is not installed")
    with ThreadPoolExecutor(6) as pool:
        for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
            under = marking(job) if tool == "initcheck" else []
            under += [program, "--tool", tool, "--error-exitcode", "9"]
            for case in ("encoder-f32", "decoder-f16", "cnn-bf16", "scatter-f32"):
                pool.submit(compare, job, BUNDLE / "small" / case, f"{tool} {case}", under)
        planted_read(job, under)


def large(job: Job) -> None:
    """Tensors of over 2^32 elements. One run takes up to 26 GiB."""
    compare_all(job, BUNDLE / ("large-rehearsal" if job.rehearsal else "large"), at_once=1)


def models(job: Job) -> None:
    compare_all(job, job.work / "exported")
    with ThreadPoolExecutor(4) as pool:
        for folder in sorted((job.work / "exported").glob("*-f32")):
            for precision in NARROWED:
                pool.submit(compare, job, folder, f"{folder.name} in {precision}", (), precision)
