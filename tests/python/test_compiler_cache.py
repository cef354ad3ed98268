"""The cache of compiled parts gives a compiler only what it saved, whole, for the same work. The
compiler is a double, which complains if it is given anything else."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import compiler_abi as abi
import compiler_double
from test_compilers import assert_right, chain, failing, floats

WEIGHTS = floats(20, 20)
MODEL = chain("MatMul", "Relu", weights=WEIGHTS)


@pytest.fixture
def loads(compiler):
    """Runs a model in a new runtime, and says whether its part came from the cache."""

    def run(model=MODEL, x=None, precision="float32", **settings):
        double = compiler(**{"fingerprint": b"SDK 1", **settings})
        loaded = double.load(model, strict=True, precision=precision)
        assert_right(loaded, model, x=floats(3, 20) if x is None else x)
        (part,) = double.parts
        return part.was_loaded

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "compiled"


def test_a_second_runtime_loads_what_the_first_compiled(loads, folder):
    assert [loads(), loads(), loads()] == [False, True, True]
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


def test_each_thing_that_goes_into_a_part_has_its_own_entry(loads, tmp_path_factory):
    changed = WEIGHTS.copy()
    changed[-1, -1] = np.nextafter(changed[-1, -1], np.float32(9))
    rebuilt = compiler_double.build(tmp_path_factory.mktemp("rebuilt"), '-DBUILD="2"')
    variants = [
        {},
        {"model": chain("MatMul", "Tanh", weights=WEIGHTS)},
        {"model": chain("MatMul", "Relu", weights=changed)},
        {"precision": "float16"},
        {"options": {"tuning": "fast"}},
        {"fingerprint": b"SDK 2"},
        {"opset": 18},
        {"library": rebuilt},
        {"flags": abi.FIXED_SHAPES},
        {"flags": abi.FIXED_SHAPES, "x": floats(4, 20)},
    ]
    assert [loads(**variant) for variant in variants] == [False] * len(variants)
    assert [loads(**variant) for variant in variants] == [True] * len(variants)


def test_an_entry_that_is_cut_off_or_changed_is_compiled_again(loads, folder):
    loads()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    places = [0, 1, 15, 16, len(whole) // 2, len(whole) - 17, len(whole) - 16, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in [*(whole[:at] for at in places), *flipped, whole + b"\0", bytes(len(whole))]:
        entry.write_bytes(damaged)
        assert not loads()
        assert entry.read_bytes() == whole
    assert loads()


def test_an_entry_under_anothers_name_is_not_loaded(loads, folder):
    loads()
    (first,) = folder.iterdir()
    loads(fingerprint=b"SDK 2")
    (second,) = set(folder.iterdir()) - {first}
    shutil.copy(first, second)
    assert not loads(fingerprint=b"SDK 2")


def test_writers_that_overlap_leave_one_whole_entry(compiler, loads, folder):
    together = threading.Barrier(4, timeout=60)

    def before(step):
        if step == "save":
            together.wait()

    doubles = [compiler(fingerprint=b"SDK 1", before=before) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda double: assert_right(double.load(MODEL), MODEL), doubles))
    assert len(list(folder.iterdir())) == 1 and loads()


def test_an_entry_that_is_half_written_is_not_seen(compiler, loads):
    seen, other = [], compiler(fingerprint=b"SDK 1")

    def before(step):
        if step == "save" and not seen:
            other.load(MODEL, strict=True)
            seen.append(other.parts[0].was_loaded)

    assert not loads(before=before)
    assert seen == [False] and loads()


def test_a_failed_save_costs_a_warning_and_leaves_no_file(loads, folder, caplog):
    assert not loads(before=failing("save", "the disk is full"))
    assert "part 1 is not cached: plugin double: the disk is full" in caplog.text
    assert not list(folder.iterdir())


def test_an_entry_that_the_compiler_refuses_is_compiled_again(loads, caplog):
    loads()
    assert not loads(before=failing("load", "the driver is newer"))
    assert "cannot load part 1 from the cache (plugin double: the driver is newer)" in caplog.text


@pytest.mark.parametrize("settings", [{"fingerprint": b""}, {"omitted": ("load",)}])
def test_nothing_is_cached_for_a_compiler_that_cannot_use_it(loads, folder, settings):
    assert [loads(**settings), loads(**settings)] == [False, False]
    assert not folder.exists()


@pytest.mark.parametrize(("name", "value"), [("PLUGBAY_CACHE", "off"), ("PLUGBAY_CACHE_MIB", "0")])
def test_the_cache_can_be_switched_off(loads, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(name, value)
    assert [loads(), loads()] == [False, False]
    assert not list(tmp_path.iterdir())


def test_the_cache_is_under_the_users_cache_folder(loads, tmp_path, monkeypatch):
    monkeypatch.delenv("PLUGBAY_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    loads()
    assert len(list((tmp_path / "plugbay/compiled").iterdir())) == 1


def test_what_others_can_write_is_neither_read_nor_written(loads, folder, caplog):
    loads()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert [loads(), loads()] == [False, True]
    folder.chmod(0o777)
    assert not loads() and not loads(fingerprint=b"SDK 2")
    assert "it is open to other users" in caplog.text and list(folder.iterdir()) == [entry]


def test_a_folder_that_cannot_be_made_costs_a_warning(loads, folder, caplog):
    folder.write_text("mine")
    assert not loads()
    assert "set PLUGBAY_CACHE to another folder" in caplog.text and folder.read_text() == "mine"


def wide(columns):
    return chain("MatMul", weights=np.full((20, columns), 0.5, np.float32))


def test_the_entries_used_longest_ago_go_and_no_other_file(loads, folder, monkeypatch, caplog):
    monkeypatch.setenv("PLUGBAY_CACHE_MIB", "1")
    first, second, third = (wide(5000 + index) for index in range(3))
    loads(first)
    others = [folder / name for name in ("notes.txt", "model.part", "0" * 64 + ".bin")]
    abandoned, recent = (folder / f"{'0' * 64}.{name}.unfinished" for name in "ab")
    for path in [*others, abandoned, recent]:
        path.write_bytes(bytes(1 << 20))
    for path in [*others, abandoned]:
        os.utime(path, (0, 0))
    loads(second)
    for path in folder.glob("?" * 64 + ".part"):
        os.utime(path, (1, 1))
    assert loads(first)
    loads(third)
    assert [loads(first), loads(third)] == [True, True]
    assert len(list(folder.glob("?" * 64 + ".part"))) == 2
    assert all(path.exists() for path in [*others, recent]) and not abandoned.exists()

    assert not loads(wide(20_000))
    assert "larger than PLUGBAY_CACHE_MIB allows" in caplog.text and loads(first)


def test_code_that_was_replaced_after_it_loaded_is_not_taken_for_the_new_build(loads, tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
    old, new = (compiler_double.build(tmp_path / it, f'-DBUILD="{it}"') for it in "ab")
    assert not loads(library=old)
    os.replace(shutil.copy(new, tmp_path / "c"), old)
    # The loader knows that name, and so gives the old code again.
    assert loads(library=old)
    assert not loads(library=new)
