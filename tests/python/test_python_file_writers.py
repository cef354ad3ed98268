"""What a file holds after Ctrl-C or an exception, and in encodings that mark their start."""

import _thread
import bz2
import contextlib
import gc
import gzip
import io
import lzma
import signal
import subprocess
import sys
import zipfile

import fsspec
import pandas as pd
import pytest

import plugbay as pb
from command import HANG
from plugbay.fsspec import FileSystem


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig"])
def test_text_has_one_byte_order_mark_at_its_start(place, encoding):
    files = pb.Files().with_options(place.scheme, **place.options)
    for name, mode, text in [("f", "w", "old"), ("f", "w", "é"), ("f", "a", "!"), ("g", "a", "é!")]:
        with files.open(place / name, mode, encoding=encoding) as file:
            file.write(text)
            assert not file.seekable()
    assert place.contents() == dict.fromkeys("fg", "é!".encode(encoding))


@pytest.mark.parametrize("mode", ["ab", "a", "wb"])
def test_ctrl_c_among_small_writes_to_a_disk_loses_none_of_them(python, mode):
    code = """if True:
        import itertools, os, signal, sys, threading, plugbay
        mode = sys.argv[1]
        for name in map(str, range(20)):
            count = 0
            with plugbay.Files().open(name, mode) as file:
                try:
                    threading.Timer(0.002, os.kill, [os.getpid(), signal.SIGINT]).start()
                    for count in itertools.count():
                        file.write(b"x" if "b" in mode else "x")
                except KeyboardInterrupt:
                    pass
            assert os.path.getsize(name) >= count
    """
    python("-c", code, mode)


def test_ctrl_c_in_a_stalled_append_is_not_hidden_by_the_close(python, gcs, gcs_double):
    gcs.put("f", b"old")
    gcs_double.fail("upload", "hold", times=None)
    code = """if True:
        import sys, plugbay
        try:
            with plugbay.Files().open(sys.argv[1], "a") as file:
                print("new", file=file, flush=True)
        except KeyboardInterrupt:
            print("stopped")
    """
    variables = python.using(gcs.variables(gcs_double.url)).environment()
    options = {"env": variables, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python.executable, "-c", code, gcs / "f"], **options) as child:
        gcs_double.wait_for("upload")
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=HANG)[0] == "stopped\n"
    assert gcs.contents() == {"f": b"old"}


class Unprintable:
    def __str__(self):
        raise KeyError


def to_csv(fs, uri, options):
    table = pd.DataFrame({"a": [*["x" * 99] * 3000, Unprintable()]})
    table.to_csv(f"plugbay://{uri}", chunksize=1000, storage_options=options)


def to_csv_with_a_bad_option(fs, uri, options):
    compression = {"method": "gzip", "no_such": 1}
    pd.DataFrame().to_csv(f"plugbay://{uri}", compression=compression, storage_options=options)


def to_csv_through_a_file(fs, uri, options):
    pd.DataFrame({"a": ["x", Unprintable()]}).to_csv(fs.open(uri, "wb"), chunksize=1)


def to_parquet(fs, uri, options):
    table = pd.DataFrame({"t": [pd.Timestamp(1)]})
    table.to_parquet(f"plugbay://{uri}", coerce_timestamps="ms", storage_options=options)


def to_parquet_of_a_type_that_it_lacks(fs, uri, options):
    pd.DataFrame({"a": [{}]}).to_parquet(f"plugbay://{uri}", storage_options=options)


def to_pickle(fs, uri, options):
    pd.to_pickle([bytes(300_000), lambda: 0], f"plugbay://{uri}", storage_options=options)


def in_a_block(opening):
    def write(fs, uri, options):
        with opening(fs, uri, options) as file:
            file.write("new" if isinstance(file, io.TextIOBase) else b"new")
            raise KeyError

    return write


def by_url(*args, **more):
    return lambda fs, uri, options: fsspec.open(f"plugbay://{uri}", *args, **more, **options)


OPENINGS = {
    "fsspec.open": by_url("wb"),
    "fsspec.open of text": by_url("w"),
    "fsspec.open with gzip": by_url("wt", compression="gzip"),
    "an OpenFile's own": lambda *args: by_url("wb", compression="bz2")(*args).open(),
    "gzip": lambda fs, uri, _: fs.open(uri, "wb", compression="gzip"),
    "text with xz": lambda fs, uri, _: fs.open(uri, "w", compression="xz"),
    "zip": lambda fs, uri, _: fs.open(uri, "wb", compression="zip"),
    "closing": lambda fs, uri, _: contextlib.closing(fs.open(uri, "wb")),
    "a wrapper": lambda fs, uri, _: io.TextIOWrapper(fs._files.open(uri, "wb")),
}
FAILURES = {name: in_a_block(opening) for name, opening in OPENINGS.items()} | {
    write.__name__: write
    for write in [
        to_csv,
        to_csv_with_a_bad_option,
        to_csv_through_a_file,
        to_parquet,
        to_parquet_of_a_type_that_it_lacks,
        to_pickle,
    ]
}


@pytest.fixture
def fs(place):
    fsspec.register_implementation("plugbay", FileSystem, clobber=True)
    return FileSystem(place.scheme, **place.options)


@pytest.mark.filterwarnings("ignore:.*never closed")
def test_an_exception_inside_a_library_leaves_the_old_content(fs, place):
    old = dict.fromkeys([*FAILURES, "t.csv.gz", "t.csv.zip"], b"old")
    if place.scheme == "file":
        # After a failure, pyarrow itself calls `os.remove` on a path that it was given.
        old = {name: data for name, data in old.items() if "parquet" not in name}
    for name in old:
        place.put(name, b"old")
        with pytest.raises((KeyError, TypeError, ValueError, NotImplementedError, AttributeError)):
            FAILURES.get(name, to_csv)(fs, place / name, place.options)
    gc.collect()
    assert place.contents() == old


def test_a_file_that_is_finished_during_another_exception_is_committed(fs, place):
    earlier = fs.open(place / "earlier", "w")
    try:
        raise KeyError
    except KeyError:
        earlier.write("new")
        earlier.close()
        for name, opening in OPENINGS.items():
            with opening(fs, place / name, place.options) as file:
                file.write("new" if isinstance(file, io.TextIOBase) else b"new")
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.callback(
            pd.DataFrame({"a": [1]}).to_csv,
            f"plugbay://{place / 'exit'}",
            storage_options=place.options,
        )
        try:
            raise KeyError
        finally:
            pd.DataFrame({"a": [1]}).to_parquet(
                f"plugbay://{place / 'finally'}", storage_options=place.options
            )
    gc.collect()
    stored = place.contents()
    assert stored.keys() == {*OPENINGS, "earlier", "exit", "finally"}
    assert stored["earlier"] == stored["fsspec.open"] == gzip.decompress(stored["gzip"]) == b"new"
    assert (
        lzma.decompress(stored["text with xz"])
        == bz2.decompress(stored["an OpenFile's own"])
        == b"new"
    )
    assert zipfile.ZipFile(io.BytesIO(stored["zip"])).read("file") == b"new"
    assert stored["exit"] == b",a\n0,1\n"


def test_a_close_by_the_programs_own_context_manager_commits(fs, place):
    @contextlib.contextmanager
    def finishing(file):
        try:
            yield
        finally:
            file.close()

    class Finishing(contextlib.nullcontext):
        def __exit__(self, *details):
            self.enter_result.close()

    for manager in (finishing, Finishing):
        file = fs._files.open(place / manager.__name__, "w")
        with pytest.raises(KeyError), manager(file):
            file.write("new")
            raise KeyError
    assert place.contents() == {"finishing": b"new", "Finishing": b"new"}


@pytest.mark.parametrize("name", ["fsspec.open", "closing"])
def test_an_orderly_end_of_a_wrappers_block_commits(fs, place, name):
    def sink():
        with OPENINGS[name](fs, place / "generator", place.options) as file:
            file.write(b"new")
            yield

    for code in (0, None, 1, "failed"):
        with pytest.raises(SystemExit), OPENINGS[name](fs, place / str(code), place.options) as f:
            f.write(b"new")
            sys.exit(code)
    generator = sink()
    next(generator)
    generator.close()
    assert place.contents() == dict.fromkeys(["0", "None", "generator"], b"new")


def test_an_orderly_exit_inside_pandas_leaves_the_old_content(fs, place):
    class Exit:
        def __str__(self):
            sys.exit(0)

    place.put("f", b"old")
    table, url = pd.DataFrame(["x", Exit()]), f"plugbay://{place / 'f'}"
    with pytest.raises(SystemExit):
        table.to_csv(url, chunksize=1, storage_options=place.options)
    gc.collect()
    assert place.contents() == {"f": b"old"}


def test_an_empty_file_that_is_never_closed_is_made_but_replaces_nothing(fs, place):
    place.put("f", b"old")
    with pytest.warns(RuntimeWarning, match="never closed") as heard:
        fs.open(place / "_SUCCESS", "wb")
        fs.open(place / "f", "wb")
    assert len(heard) == 1
    assert place.contents() == {"_SUCCESS": b"", "f": b"old"}


@pytest.mark.filterwarnings("ignore:.*never closed")
def test_a_table_that_pyarrow_refuses_makes_no_file(fs, place):
    with pytest.raises(NotImplementedError):
        to_parquet_of_a_type_that_it_lacks(fs, place / "f", place.options)
    gc.collect()
    assert place.contents() == {}


def test_a_transaction_does_not_commit_a_file_that_failed_inside_it(fs, place):
    with fs.transaction:
        fs.pipe(place / "whole", b"new")
        with pytest.raises(KeyError):
            FAILURES["gzip"](fs, place / "half", None)
    assert place.contents() == {"whole": b"new"}


def test_a_file_that_is_open_when_the_program_fails_is_discarded(python):
    code = "from plugbay.fsspec import FileSystem; f = FileSystem().open('f', 'wb'); f.write(b'x')"
    assert "never closed" in python.attempt("-c", f"{code}; 1 / 0").stderr
    assert not (python.folder / "f").exists()
    python("-c", code)
    assert (python.folder / "f").read_text() == "x"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_pandas_and_fsspec_write_one_byte_order_mark(fs, place, encoding):
    how = {"encoding": encoding, "index": False, "header": False, "storage_options": place.options}
    for mode in "wa":
        pd.DataFrame(["é"]).to_csv(f"plugbay://{place / 'pandas'}", mode=mode, **how)
        with by_url(mode, encoding=encoding)(fs, place / "fsspec", place.options) as file:
            file.write("é\n")
    with fs.open(place / "gzip", "w", encoding=encoding, compression="gzip") as file:
        file.write("é\né\n")
    stored = place.contents()
    assert (
        stored["pandas"]
        == stored["fsspec"]
        == gzip.decompress(stored["gzip"])
        == "é\né\n".encode(encoding)
    )


class CtrlC:
    """Python acts on this signal as the next function begins."""

    __del__ = staticmethod(_thread.interrupt_main)


@pytest.mark.parametrize(("mode", "content"), [("wb", b"new"), ("w", "new")])
def test_ctrl_c_as_a_block_ends_discards_its_file(tmp_path, mode, content):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), pb.Files().open(tmp_path / "f", mode) as file:
        file.write(content)
        CtrlC()
    assert file.closed
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


def test_ctrl_c_as_a_block_ends_stops_its_tape():
    with pytest.raises(KeyboardInterrupt), pb.Tape():
        CtrlC()
    assert not pb._native.is_recording()
