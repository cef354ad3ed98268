"""pandas, pyarrow and fsspec's own calls, through `plugbay.fsspec`."""

import gzip
import io
import os
import pickle
import subprocess
import zipfile

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from fsspec.callbacks import Callback

from places import ODD_NAMES, Place
from plugbay.fsspec import FileSystem

TABLE = pd.DataFrame({"city": ["Zürich", "a/b c", "Zürich", "東京"], "n": [1, 2, 3, 4]})

everywhere = pytest.mark.parametrize("place", ["file", "gs", "s3"], indirect=True)


@pytest.fixture(autouse=True, scope="module")
def entry_point():
    """What the wheel's metadata does."""
    fsspec.register_implementation("plugbay", FileSystem, clobber=True)


@pytest.fixture
def fs(place):
    return FileSystem(place.scheme, **place.options, skip_instance_cache=True)


def in_order(table):
    return table.astype({"city": str}).sort_values("n", ignore_index=True)[["city", "n"]]


@everywhere
def test_pandas_writes_and_reads_csv_and_parquet(place):
    url, options = f"plugbay://{place.uri}/new", {"storage_options": place.options}
    TABLE.to_csv(f"{url}/t.csv.gz", index=False, **options)
    TABLE.to_parquet(f"{url}/t.parquet", **options)
    stored = place.contents()
    assert stored.keys() == {"new/t.csv.gz", "new/t.parquet"}
    assert gzip.decompress(stored["new/t.csv.gz"]).decode() == TABLE.to_csv(index=False)
    assert pd.read_parquet(io.BytesIO(stored["new/t.parquet"])).equals(TABLE)
    assert pd.read_csv(f"{url}/t.csv.gz", **options).equals(TABLE)
    assert pd.read_parquet(f"{url}/t.parquet", columns=["n"], **options).equals(TABLE[["n"]])
    with pytest.raises(FileNotFoundError, match=r"nothing\.csv"):
        pd.read_csv(f"{url}/nothing.csv", **options)


@everywhere
def test_a_partitioned_dataset_is_written_filtered_and_replaced(fs, place):
    url, options = f"plugbay://{place.uri}/set", {"storage_options": place.options}
    TABLE.to_parquet(url, partition_cols=["city"], **options)
    folders = {key.split("/")[1] for key in place.contents()}
    assert folders == {"city=Z%C3%BCrich", "city=a%2Fb%20c", "city=%E6%9D%B1%E4%BA%AC"}
    assert in_order(pd.read_parquet(url, **options)).equals(TABLE)

    how = {"filesystem": fs, "existing_data_behavior": "delete_matching"}
    pq.write_to_dataset(pa.table({"city": ["Zürich"], "n": [9]}), place / "set", ["city"], **how)
    dataset = pyarrow.dataset.dataset(place / "set", filesystem=fs, partitioning="hive")
    assert sorted(dataset.to_table()["n"].to_pylist()) == [2, 4, 9]
    assert dataset.to_table(filter=pyarrow.dataset.field("city") == "a/b c").num_rows == 1


@everywhere
@pytest.mark.parametrize("name", ODD_NAMES)
def test_an_odd_name_is_kept_and_touches_no_neighbour(fs, place, tmp_path, name):
    # These match the names, if those are taken for patterns.
    neighbours = {"d/f": b"f", "d/qq#1": b"q"}
    for key, data in {f"d/{name}": b"odd", **neighbours}.items():
        place.put(key, data)
    uri, local = place / f"d/{name}", Place(tmp_path / "local")
    assert uri in fs.ls(place / "d", detail=False) and uri in fs.glob(place / "d/*")
    assert fs.cat(uri) == b"odd" and fs.info(uri)["size"] == 3
    fs.get(uri, local / name)
    assert local.contents() == {name: b"odd"}
    fs.put(local / name, place / "put/")
    fs.cp(uri, place / "copy")
    fs.mv(uri, place / f"moved/{name}")
    fs.cp(place / "moved", place / f"trees/{name}", recursive=True)
    fs.cp(place / f"trees/{name}", place / "tree", recursive=True)
    fs.rm([place / f"trees/{name}", place / f"moved/{name}"], recursive=True)
    kept = {f"put/{name}": b"odd", "copy": b"odd", f"tree/{name}": b"odd"}
    assert place.contents() == neighbours | kept


@pytest.mark.parametrize(("mode", "new"), [("wb", b"new"), ("w", "new")])
def test_a_file_is_replaced_at_once_or_not_at_all(fs, place, mode, new):
    place.put("f", b"old")
    with pytest.raises(KeyError), fs.open(place / "f", mode) as file:
        file.write(new)
        file.flush()
        raise KeyError
    assert place.contents() == {"f": b"old"}


def test_a_transaction_commits_all_its_files_at_its_end_or_none(fs, place):
    def write_both():
        fs.pipe(place / "a", b"a")
        with fs.open(place / "b", "w") as file:
            file.write("b")
        assert place.contents() == {}

    with pytest.raises(KeyError), fs.transaction:
        write_both()
        raise KeyError
    assert place.contents() == {}
    with fs.transaction:
        write_both()
    assert place.contents() == {"a": b"a", "b": b"b"}


@pytest.mark.parametrize("cache", ["simplecache", "blockcache"])
def test_compression_and_chained_urls_work(fs, place, tmp_path, cache):
    with fs.open(place / "t.gz", "wt", compression="gzip") as file:
        file.write("packed")
    del file
    assert gzip.decompress(place.contents()["t.gz"]) == b"packed"
    with fs.open(place / "a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner", "deep")
    url = f"zip://inner::{cache}::plugbay://{place / 'a.zip'}"
    options = {"plugbay": place.options, cache: {"cache_storage": str(tmp_path / "cache")}}
    with fsspec.open(url, **options) as file:
        assert file.read() == b"deep"


def test_ranges_are_pythons_slices(fs, place):
    data = bytes(range(100))
    place.put("f", data)
    bounds = [None, 0, 7, 100, 500, -3, -500]
    starts, ends = zip(*((start, end) for start in bounds for end in bounds), strict=True)
    expected = [data[start:end] for start, end in zip(starts, ends, strict=True)]
    assert [fs.cat_file(place / "f", *pair) for pair in zip(starts, ends, strict=True)] == expected
    paths = [place / "f"] * len(starts) + [place / "nothing"]
    *parts, missing = fs.cat_ranges(paths, [*starts, 0], [*ends, 1])
    assert parts == expected and isinstance(missing, FileNotFoundError)


def test_moves_follow_mv_and_lose_nothing(fs, place):
    for key in ["a/x", "a/y", "b/x", "c/deep/z"]:
        place.put(key, key.encode())
    with pytest.raises(FileExistsError):
        fs.mv(place / "*/x", place / "all/")
    with pytest.raises(FileExistsError, match="before it is moved"):
        fs.mv([place / "a/x", place / "a/y"], [place / "a/y", place / "a/x"])
    fs.mv(place / "a/x", place / "a/x")
    with pytest.raises(ValueError, match="same entry"):
        fs.mv(place / "a/x", place / "a")
    fs.mv(place / "c", place / "b", recursive=True)
    fs.mv(place / "a/*", place / "all/")
    assert place.contents() == {
        "all/x": b"a/x",
        "all/y": b"a/y",
        "b/x": b"b/x",
        "b/c/deep/z": b"c/deep/z",
    }


def test_rm_keeps_what_only_shares_a_prefix_and_never_takes_a_bucket(fs, place):
    for key in ["p/r/a", "p/r/d/b", "p/r2/b"]:
        place.put(key, b"")
    with pytest.raises(OSError, match="not empty"):
        fs.rm(place / "p/r")
    fs.rm(place / "p/r/**", recursive=True)
    with pytest.raises(FileNotFoundError):
        fs.rm(place / "p/r", recursive=True)
    if place.scheme != "file":
        with pytest.raises(ValueError, match="bucket"):
            fs.rm(place.uri, recursive=True)
    assert place.contents() == {"p/r2/b": b""}


@pytest.fixture
def store(gcs, gcs_double):
    return FileSystem("gs", endpoint=gcs_double.url, anonymous=True, skip_instance_cache=True)


def files_of(bucket):
    return {key: data for key, data in bucket.contents().items() if not key.endswith("/")}


@pytest.mark.parametrize(
    ("operand", "options", "left"),
    [
        ("d/a/", {"recursive": True}, {"d/a", "d/c"}),
        ("d/a/", {"recursive": True, "maxdepth": 1}, {"d/a", "d/c"}),
        ("d/*/", {"recursive": True}, {"d/a", "d/c"}),
        ("d/a/*", {}, {"d/a", "d/c"}),
        ("d/a", {}, {"d/a/b", "d/c"}),
        ("d/*", {"recursive": True}, set()),
    ],
)
def test_rm_tells_a_directory_from_an_object_of_its_name(
    store, gcs, gcs_double, operand, options, left
):
    gcs_double.fill(gcs.name, ["d/a", "d/a/b", "d/c"])
    with pytest.raises(FileNotFoundError):
        store.rm(gcs / "d/c/", recursive=True)
    with pytest.raises(OSError, match="not empty"):
        store.rmdir(gcs / "d/a/")
    store.rm(gcs / operand, **options)
    assert gcs.contents().keys() == left


def test_cp_get_and_mv_tell_a_directory_from_an_object_of_its_name(
    store, gcs, gcs_double, tmp_path
):
    gcs_double.fill(gcs.name, ["d/a", "d/a/b"])
    assert store.find(gcs / "d/a/") == store.find(gcs / "d/a/", maxdepth=1) == [gcs / "d/a/b"]
    store.get(gcs / "d/a/", f"{tmp_path}/got", recursive=True)
    assert Place(tmp_path).contents() == {"got/b": b"d/a/b"}
    store.cp(gcs / "d/a/", gcs / "copy", recursive=True)
    store.cp(gcs / "d", gcs / "both", recursive=True)
    store.mv(gcs / "d/a/", gcs / "moved", recursive=True)
    below = dict.fromkeys(["copy/b", "both/a/b", "moved/b"], b"d/a/b")
    assert files_of(gcs) == below | dict.fromkeys(["d/a", "both/a"], b"d/a")


def test_an_empty_object_beside_a_directory_stands_for_it(store, gcs, tmp_path):
    for key, data in {"d/ds": b"", "d/ds/part-0": b"rows", "d/empty": b""}.items():
        gcs.put(key, data)
    assert store.isdir(gcs / "d/ds") and store.du(gcs / "d/ds") == 4
    assert (
        store.find(gcs / "d") == store.find(gcs / "d", 5) == [gcs / "d/ds/part-0", gcs / "d/empty"]
    )
    store.get(gcs / "d/ds", f"{tmp_path}/one", recursive=True)
    store.get(gcs / "d", f"{tmp_path}/all", recursive=True)
    assert Place(tmp_path).contents() == {
        "one/part-0": b"rows",
        "all/ds/part-0": b"rows",
        "all/empty": b"",
    }
    store.cp(gcs / "d/ds", gcs / "copy", recursive=True)
    assert gcs.contents()["copy/part-0"] == b"rows"
    store.mv(gcs / "d/ds", gcs / "moved", recursive=True)
    for key, data in {"d/ds": b"", "d/ds/part-0": b"more"}.items():
        gcs.put(key, data)
    store.rm(gcs / "d/ds", recursive=True)
    assert files_of(gcs) == {"copy/part-0": b"rows", "moved/part-0": b"rows", "d/empty": b""}


@pytest.mark.parametrize("maxdepth", [None, 3])
def test_a_directory_that_may_not_be_listed_is_not_taken_for_empty(
    store, gcs, gcs_double, tmp_path, maxdepth
):
    gcs_double.fill(gcs.name, ["d/f", "d/private/f"])
    gcs_double.fail("prefix=d%2Fprivate", 403, times=None)
    assert store.cat(gcs / "d/private/f") == b"d/private/f"
    calls = [
        store.find,
        store.du,
        lambda path, maxdepth: list(store.walk(path, maxdepth)),
        lambda path, maxdepth: store.glob(f"{path}/**", maxdepth),
        lambda path, maxdepth: store.get(path, tmp_path, recursive=True, maxdepth=maxdepth),
    ]
    for call in calls:
        with pytest.raises(PermissionError):
            call(gcs / "d/private", maxdepth=maxdepth)
    with pytest.raises(PermissionError):
        list(store.walk(gcs / "d", maxdepth))
    assert len(list(store.walk(gcs / "d", maxdepth, on_error="omit"))) == 1


def test_a_copy_that_would_lose_a_file_or_copy_nothing_fails(fs, place):
    keys = ["a/z", "a/a/z", "b/z"]
    for key in keys:
        place.put(key, key.encode())
    with pytest.raises(FileExistsError, match="one name"):
        fs.cp([place / "a/z", place / "b/z"], place / "all/")
    with pytest.raises(FileExistsError, match="before it is copied"):
        fs.cp(place / "a/", place.uri, recursive=True)
    if place.scheme != "file":
        with pytest.raises(FileNotFoundError):
            fs.cp(place / "a", "gs://no-such-bucket/a", recursive=True)
    assert place.contents() == {key: key.encode() for key in keys}


def test_put_with_create_loses_to_a_file_that_comes_meanwhile(fs, place, tmp_path):
    class Rival(Callback):
        def set_size(self, size):
            place.put("f", b"first")

    (tmp_path / "late").write_text("late")
    with pytest.raises(FileExistsError):
        fs.put_file(tmp_path / "late", place / "f", callback=Rival(), mode="create")
    assert place.contents() == {"f": b"first"}


def test_a_link_in_a_circle_ends_a_walk_and_is_removed_alone(tmp_path, monkeypatch):
    Place(tmp_path).put("kept/f", b"")
    (tmp_path / "d").mkdir()
    (tmp_path / "d/up").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    fs = FileSystem()
    assert fs.find("d") == fs.find("./d/", maxdepth=9) == [f"{tmp_path}/d/up"]
    fs.rm((tmp_path / "d").as_uri(), recursive=True)
    for here in ["", "."]:
        with pytest.raises(ValueError, match="working directory"):
            fs.rm(here, recursive=True)
    assert os.listdir() == ["kept"] and os.listdir("kept") == ["f"]


@pytest.mark.parametrize(
    "call",
    [
        lambda fs: fs.rm("d/*", recursive=True, maxdepth=3),
        lambda fs: fs.rm("d/l", recursive=True, maxdepth=2),
        lambda fs: fs.rm("d/l/", recursive=True, maxdepth=2),
        lambda fs: fs.mv("d/l/", "e"),
    ],
)
def test_rm_and_mv_take_a_link_and_not_what_it_leads_to(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    Place(tmp_path).put("out/keep", b"")
    os.mkdir("d")
    os.mkdir("e")
    os.symlink("../out", "d/l")
    call(FileSystem())
    assert os.listdir("d") == [] and os.listdir("out") == ["keep"]


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ["~/f", "~$draft"]:
        FileSystem().pipe_file(f"plugbay://{name}", b"x")
    assert Place(tmp_path).contents() == {"home/f": b"x", "~$draft": b"x"}


def test_a_refusal_is_not_taken_for_a_missing_file(gcs, gcs_double):
    gcs.put("d/f", b"")
    gcs_double.fail("GET", 403, times=None)
    options = {"endpoint": gcs_double.url, "anon": True}
    fs = FileSystem("gs", **options)
    for call, path in [(fs.exists, "d/f"), (fs.isfile, "d/f"), (fs.find, "d"), (fs.glob, "d/*")]:
        with pytest.raises(PermissionError):
            call(gcs / path)
    with pytest.raises(PermissionError):
        pd.read_csv(f"plugbay://{gcs / 'd/f'}", storage_options=options)


@pytest.mark.parametrize("verb", ["get", "cp"])
def test_a_key_that_climbs_is_not_written_outside_the_target(gcs, gcs_double, tmp_path, verb):
    gcs_double.fill(gcs.name, ["d/../escaped", "d/kept"])
    fs = FileSystem("gs", **Place(gcs).options)
    with pytest.raises(ValueError, match=r"outside|\.\."):
        getattr(fs, verb)(gcs / "d", tmp_path / "target", recursive=True)
    assert not (tmp_path / "escaped").exists()


def test_a_whole_tree_costs_one_listing(gcs, gcs_double):
    names = [f"d/{a}/{b}/f" for a in range(5) for b in range(5)]
    gcs_double.fill(gcs.name, names)
    fs = FileSystem("gs", endpoint=gcs_double.url, anonymous=True)
    # An instance asks once what kind of bucket this is.
    fs.ls(gcs.uri)
    gcs_double.forget()
    assert fs.find(gcs / "d") == [gcs / name for name in names]
    assert len(gcs_double.log()) <= 3


def test_a_callback_hears_the_bytes(fs, place, tmp_path):
    place.put("f", bytes(3_000_000))
    callback = Callback()
    fs.get_file(place / "f", tmp_path / "got", callback=callback)
    assert callback.size == callback.value == 3_000_000 == (tmp_path / "got").stat().st_size


def test_a_misspelt_option_is_refused_with_the_right_one():
    with pytest.raises(ValueError, match="endpoint"):
        pd.read_csv("plugbay://s3://b/k", storage_options={"endpont": "x"})
    with pytest.raises(ValueError, match="scheme="):
        FileSystem(endpoint="x")


def test_the_package_does_not_import_fsspec(python):
    python("-c", "import plugbay, sys; plugbay.Files(); assert 'fsspec' not in sys.modules")


def test_register_takes_only_free_schemes_unless_it_is_told(python):
    code = """if True:
        import fsspec, plugbay.fsspec, pytest
        from fsspec.implementations.memory import MemoryFileSystem
        owner = lambda scheme: fsspec.get_filesystem_class(scheme).__module__.partition(".")[0]
        fsspec.register_implementation("az", MemoryFileSystem)
        # gcsfs is installed, and s3fs is only known.
        assert plugbay.fsspec.register() == plugbay.fsspec.register() == ["grpc", "s3"]
        assert [owner(it) for it in ("s3", "az", "http", "file")] == ["plugbay"] + ["fsspec"] * 3
        with pytest.raises(ValueError, match="gcsfs serves gs://.*replace=True"):
            plugbay.fsspec.register("gs")
        with pytest.raises(NotImplementedError, match="no loaded plugin serves zz://"):
            plugbay.fsspec.register("zz")
        with pytest.raises(ValueError, match="file://"):
            plugbay.fsspec.register("file", replace=True)
        assert plugbay.fsspec.register("gs", replace=True) == ["gs"] and owner("gs") == "plugbay"
    """
    python("-c", code)


def test_an_outsiders_scheme_serves_pandas_here_and_unpickled_in_a_worker(plugbay, python):
    plugbay("new", "filesystem", "mine", "--lang", "c")
    subprocess.run(["make", "-C", plugbay.folder / "mine"], check=True, capture_output=True)
    (python.folder / "table").write_bytes(pickle.dumps(TABLE))
    parent = """if True:
        import fsspec, os, pandas, plugbay.fsspec
        plugbay.load_plugin("mine/libplugbay_plugin_mine.so")
        assert "mine" in plugbay.fsspec.register()
        table, options = pandas.read_pickle("table"), {"storage_options": {"root": "store"}}
        table.to_csv("mine:///d/t.csv", index=False, **options)
        table.to_parquet("mine:///set", partition_cols=["n"], **options)
        assert sorted(pandas.read_parquet("mine://set", **options).city) == sorted(table.city)
        assert fsspec.filesystem("mine", root="store").ls("/", detail=False) == ["/d", "/set"]
        pandas.to_pickle(fsspec.open("mine://d/t.csv", "r", root="store"), "sent")
        # pyarrow's threads can abort an interpreter that ends this soon, on any fsspec filesystem.
        os._exit(0)
    """
    python("-c", parent)
    expected = TABLE.to_csv(index=False)
    assert (python.folder / "store/files/d/t.csv").read_text() == expected
    worker = "import pickle; print(pickle.load(open('sent', 'rb')).open().read(), end='')"
    assert python("-c", worker).stdout == expected
