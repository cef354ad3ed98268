"""Short, seeded runs of the fuzz targets. `tests/fuzz/run` makes long ones, led by coverage."""

import re

import pytest

import fuzz_seeds
from command import Plugbay, built

RUNS = {"uris": 20_000, "globs": 5000, "tensors": 50_000, "manifests": 20_000}
RUNS |= {"models": 20_000, "graphs": 20_000, "requests": 10_000}


@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", fuzz_seeds.SEEDS)
def test_no_mutation_breaks_a_target(tmp_path, target, times):
    seeds, runs = fuzz_seeds.write(tmp_path, target), RUNS[target] * times
    done = Plugbay(built("plugbay-fuzz"), tmp_path)(f"--seeded={target}", seeds, runs, times)
    # A run in which nearly all inputs met one end would show little.
    accepted, refused = map(int, re.findall(r"\d+", done.stdout))
    assert min(accepted, refused) > runs // 50
