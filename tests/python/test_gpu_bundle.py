"""Rehearses the GPU bundle on the doubles. That finds typos, and proves nothing about hardware."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from command import ROOT, Plugbay
from exported import torch_python


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle that has been moved since it was packed."""
    packed = tmp_path_factory.mktemp("bundle") / "packed"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/python")}
    subprocess.run(
        [sys.executable, ROOT / "tests/gpu/pack.py", packed], env=environment, check=True
    )
    return packed.rename(packed.with_name("the bundle"))


@pytest.fixture
def rehearse(bundle, on_doubles, tmp_path):
    """Gives the status, the table, and each result by its step and name."""

    def run(*args, python=sys.executable, **variables):
        path = f"{tmp_path}:{Path(python).parent}:/usr/bin:/bin"
        script = Plugbay(bundle / "run", tmp_path, on_doubles.variables).using(variables, PATH=path)
        done = script.attempt("--rehearsal", "--output", "out", *args, timeout=3600)
        assert done.stdout.endswith("it proves nothing about hardware\n"), done.stderr
        rows = json.loads((tmp_path / "out/results.json").read_text())["results"]
        return done.returncode, done.stdout, {(row["step"], row["name"]): row for row in rows}

    return run


def fake_sanitizer(folder, body):
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "compute-sanitizer").chmod(0o755)


def test_it_holds_every_module_of_ours_that_it_imports(bundle):
    ours = {path.stem for path in (ROOT / "tests").glob("*/*.py")}
    scripts = {path.stem: path.read_text() for path in bundle.glob("*.py")}
    imported = re.findall(r"^ *(?:from|import) (\w+)", "".join(scripts.values()), re.MULTILINE)
    assert "job" in imported and ours.intersection(imported) <= scripts.keys()


def test_its_python_package_finds_the_gpu(bundle, on_doubles):
    # The default runtime lasts until the process ends, which the doubles would take for a leak.
    ones = "pb.ones(2, device=pb.Runtime().device('cuda'))"
    code = f"import plugbay as pb; print(pb.__file__, ({ones} * 3).tolist())"
    python = Plugbay(Path(sys.executable), on_doubles.folder, on_doubles.variables)
    shown = python.using(PYTHONPATH=str(bundle))("-c", code).stdout
    assert shown == f"{bundle}/plugbay/__init__.py [3.0, 3.0]\n"


def test_a_step_that_overruns_or_fails_stops_no_other(rehearse, tmp_path):
    fake_sanitizer(tmp_path, "exec sleep 600")
    steps = ("sanitizer", "large", "--patience", 0.02)
    status, table, rows = rehearse(*steps, CUDA_DOUBLE_DEVICES="")
    assert status == 1
    assert "deadline" in rows["sanitizer", "sanitizer"]["result"] and "deadline" in table
    assert {row["status"] for (step, _), row in rows.items() if step == "large"} == {"FAILED"}


def test_a_wrong_result_fails(rehearse, bundle):
    path = bundle / "large-rehearsal/copy/expected-0.npz"
    saved, expected = path.read_bytes(), dict(np.load(path))
    expected["y"][-1, -1] += 0.1
    np.savez(path, **expected)
    try:
        status, _, rows = rehearse("large", "--patience", 10)
    finally:
        path.write_bytes(saved)
    assert status == 1 and len(rows) == 5
    assert [name for (_, name), row in rows.items() if row["status"] != "ok"] == ["copy"]


@pytest.mark.slow
def test_a_sanitizer_that_misses_the_planted_read_fails(rehearse, tmp_path):
    fake_sanitizer(tmp_path, 'shift 4; exec "$@"')
    _, _, rows = rehearse("sanitizer", "--patience", 10)
    failed = [name for (_, name), row in rows.items() if row["status"] != "ok"]
    assert failed == ["initcheck planted read"] and len(rows) == 17


@pytest.mark.slow
def test_every_step_runs(rehearse, tmp_path):
    report = r"printf 'Uninitialized read\n at finish_Map\n'; exit 9"
    fake_sanitizer(tmp_path, f'if [ "$SKIP_PRODUCTS" ]; then {report}; fi; shift 4; exec "$@"')
    status, table, rows = rehearse("--patience", 10, python=torch_python())
    assert status == 0, table
    steps = [step for (step, _), row in rows.items() if row["status"] in ("ok", "MISSED")]
    checks = {"device": 1, "small": 10, "check": 1, "sanitizer": 17, "large": 5}
    with_pytorch = {"export": 9, "models": 17, "dlpack": 8, "bert": 4, "bandwidth": 14, "upload": 1}
    with_pytorch |= {"cliffs": 19, "nodes": 1, "layers": 6, "resnet": 2, "llama": 3}
    assert {step: steps.count(step) for step in steps} == checks | with_pytorch
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "check.xml",
        "log.txt",
        "results.json",
    }
