"""The cuda plugin's cache of compiled kernels, through the command, on the doubles."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx_models import model, node, save

X = np.array([3, -4, 5], dtype=np.int32)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "kernels"


@pytest.fixture
def negate(on_doubles, cache, tmp_path):
    """Runs a model that needs one module, checks its answer, and gives what was logged."""
    path = save(model([node("Neg", "x", "y")], {"x": X}, ["y"]), tmp_path / "negate.onnx")
    np.save(tmp_path / "x.npy", X)

    def run(*args, device="cuda:0", **variables):
        plugbay = on_doubles.using({"PLUGBAY_CUDA_CACHE": str(cache), **variables})
        done = plugbay("run", path, "--input=x.npy", "--device", device, "--strict", "-v", *args)
        assert "[-3, 4, -5]" in done.stdout
        return done.stderr

    return run


def compiles(log):
    return "compiled unary.cu" in log


def test_a_module_is_compiled_once_for_each_architecture(negate, cache):
    devices = ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cuda:0"]
    assert [compiles(negate(device=d)) for d in devices] == [True, False, True, False, False]
    assert [path.suffix for path in cache.iterdir()] == [".cubin"] * 2


@pytest.mark.parametrize(
    "damage",
    [lambda entry: entry[: len(entry) // 2], lambda entry: entry[:99] + b"\xaa\x55" + entry[101:]],
    ids=["cut off", "changed"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(negate, cache, damage):
    negate()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(negate()), compiles(negate())] == [True, False]


def test_processes_that_fill_an_empty_cache_at_once_leave_one_whole_entry(negate, cache):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: negate(), range(4)))
    assert len(list(cache.iterdir())) == 1
    assert not compiles(negate())


def test_a_folder_that_cannot_be_written_costs_only_a_warning(negate, cache):
    # Unlike a permission, a file in the way also stops root.
    cache.touch()
    log = negate()
    assert log.count(f"cannot keep compiled kernels in {cache}") == 1
    assert "cuda.cache" in log


def test_the_option_stands_over_the_variable_and_can_turn_the_cache_off(negate, cache, tmp_path):
    negate("--option=cuda.cache=off")
    assert not list(tmp_path.rglob("*.cubin"))
    negate("--option=cuda.cache=~/my kernels")
    assert [path.parent for path in tmp_path.rglob("*.cubin")] == [tmp_path / "home/my kernels"]


@pytest.mark.parametrize("chosen", [True, False])
def test_by_default_it_is_in_the_users_cache_folder(negate, tmp_path, chosen):
    root = tmp_path / ("elsewhere" if chosen else "home/.cache")
    negate(PLUGBAY_CUDA_CACHE=None, XDG_CACHE_HOME=str(root) if chosen else None)
    assert [path.parent for path in tmp_path.rglob("*.cubin")] == [root / "plugbay/cuda"]
