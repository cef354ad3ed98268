"""examples/zip, on archives that Python's zipfile wrote."""

import io
import os
import random
import struct
import subprocess
import zipfile
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
import onnx
import pytest

import out_of_tree
from onnx_models import model, node

both_methods = pytest.mark.parametrize(
    "method", [ZIP_STORED, ZIP_DEFLATED], ids=["store", "deflate"]
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return out_of_tree.build("zip", tmp_path_factory.mktemp("zip"))


@pytest.fixture
def fs(library, tmp_path, monkeypatch):
    """The start of an `fs` command that has the plugin. Tests run in the command's folder."""
    monkeypatch.chdir(tmp_path)
    return "--plugin", library, "fs"


@pytest.fixture
def read(plugbay, fs):
    def content(uri):
        plugbay(*fs, "cp", uri, "copied")
        return Path("copied").read_bytes()

    return content


def text(size, seed=0):
    """Bytes that deflate to about half, and never repeat."""
    return random.Random(seed).randbytes(size // 2 + 1).hex().encode()[:size]


def pack(members, method=ZIP_DEFLATED):
    output = io.BytesIO()
    with ZipFile(output, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


TREE = {
    "empty": b"",
    "a.txt": b"hello",
    "a/b/c/deep.bin": text(70_000),
    "a/b.bin": text(3 << 20, 1),
    "a b+c/[x]%2Fy?#ä!": b"odd",
    "bare/": b"",
}


def files_in(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@both_methods
def test_a_tree_comes_out_as_zipfile_extracts_it(plugbay, fs, method):
    Path("t.zip").write_bytes(pack(TREE, method))
    ZipFile("t.zip").extractall("want")
    plugbay(*fs, "cp", "-r", "zip://t.zip!/", "got")
    assert files_in(Path("got")) == files_in(Path("want"))


def test_directories_need_no_record_of_their_own(plugbay, fs):
    Path("t.zip").write_bytes(pack(TREE))
    for inside, names in [("", "a,a b+c,a.txt,bare,empty"), ("!/a", "b,b.bin"), ("!/bare/", "")]:
        lines = plugbay(*fs, "ls", f"zip://t.zip{inside}").stdout.splitlines()
        assert ",".join(line.rstrip("/") for line in lines) == names
    assert "directory" in plugbay(*fs, "stat", "zip://t.zip!/a/b/c").stdout
    assert "70000" in plugbay(*fs, "stat", "zip://t.zip!/a/b/c/deep.bin").stdout


def test_a_time_is_shown_if_the_archive_says_its_zone(plugbay, fs, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    stamped = ZipInfo("a")
    stamped.extra = struct.pack("<HHBI", 0x5455, 5, 1, 1_000_000_000)
    Path("t.zip").write_bytes(pack({stamped: b""}))
    assert "2001-09-09" in plugbay(*fs, "stat", "zip://t.zip!/a").stdout


@pytest.mark.parametrize(
    ("command", "uri", "complaint"),
    [
        ("cat", "t.zip!/a/missing", "no such file or directory in the archive"),
        ("cat", "t.zip!/a", "is a directory"),
        ("stat", "t.zip!/a.txt/x", "not a directory"),
        ("stat", "t.zip!/a.tx", "no such file"),
        ("stat", "gone.zip!/a", "gone.zip"),
        ("cat", "t.zip/a.txt", "expected zip://ARCHIVE!/PATH"),
        ("rm", "t.zip!/a.txt", "zip:// cannot"),
    ],
)
def test_a_wrong_path_is_refused_by_its_cause(plugbay, fs, command, uri, complaint):
    Path("t.zip").write_bytes(pack({"a.txt": b"", "a/b": b""}))
    assert complaint in plugbay.fails(*fs, command, f"zip://{uri}")


@both_methods
def test_a_zip_in_a_zip_is_read_at_any_offset(plugbay, fs, tmp_path, method):
    members = {f"{index}": text(300_001, index) for index in range(12)}
    # So many records that the directory lies several blocks before the end, where it is looked for.
    inner = pack(members | {f"{index:0200}": b"" for index in range(4000)}, ZIP_STORED)
    Path("outer.zip").write_bytes(pack({"d/inner.zip": inner}, method))
    names = random.Random(0).sample(list(members), len(members))
    uris = [f"zip://zip://{tmp_path.as_uri()}/outer.zip!/d/inner.zip!/{name}" for name in names]
    assert plugbay(*fs, "cat", *uris).stdout.encode() == b"".join(map(members.get, names))


def test_archives_as_other_tools_write_them_are_read(read, monkeypatch):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    content = text(5000)
    with ZipFile(streamed := Pipe(), "w", ZIP_DEFLATED) as archive:
        archive.writestr("d/a", content)
        archive.comment = b"c" * 60_000
    windows = ZipInfo("d\\a")
    windows.create_system = 0
    with pytest.warns(UserWarning, match="Duplicate"):
        updated = pack({ZipInfo("d/a"): b"old", ZipInfo("d/a"): content})
    archives = {
        "streamed": streamed.getvalue(),
        "self-extracting": b"#!/bin/sh\nexit\n" + pack({"d/a": content}),
        "padded": pack({"d/a": content}) + bytes(512),
        "backslashes": pack({windows: content}),
        "dotted": pack({"./d//a": content}),
        "absolute": pack({"/d/a": content}),
        "updated": updated,
    }
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    archives["zip64"] = pack({"first": content[::-1], "d/a": content})
    for name, archive in archives.items():
        Path(name).write_bytes(archive)
        assert read(f"zip://{name}!/d/a") == content, name


def test_a_member_that_climbs_out_is_left_out_with_a_warning(plugbay, fs):
    Path("t.zip").write_bytes(pack({"../up": b"x", "a": b"y"}))
    assert '"../up"' in plugbay(*fs, "cp", "-r", "zip://t.zip!/", "got").stderr
    assert files_in(Path("got")) == {"a": b"y"} and not Path("up").exists()


def patched(archive, offset, change):
    """An archive with new bytes in its first central record."""
    at = archive.index(b"PK\x01\x02") + offset
    return archive[:at] + change + archive[at + len(change) :]


STORED, DEFLATED = (pack({"a": text(5000)}, method) for method in (ZIP_STORED, ZIP_DEFLATED))
BROKEN = {
    "empty": (b"", "not a zip archive"),
    "html": (b"<html>Not found</html>" * 9, "not a zip archive"),
    "cut": (DEFLATED[:-30], "cut short"),
    "cut-after-inner": (pack({"x.npz": STORED, "a": text(900)}, ZIP_STORED)[:-500], "cut short"),
    "directory": (patched(DEFLATED, 0, b"XX"), "corrupt"),
    "header": (b"XX" + DEFLATED[2:], "header is missing"),
    "offset": (patched(DEFLATED, 42, struct.pack("<I", 1 << 30)), "corrupt"),
    "bit": (STORED[:100] + b"!" + STORED[101:], "checksum is wrong"),
    "stream": (DEFLATED[:31] + b"\xff" + DEFLATED[32:], "compressed data is invalid"),
    "larger": (patched(DEFLATED, 24, struct.pack("<I", 5001)), "compressed data is invalid"),
    "smaller": (patched(DEFLATED, 24, struct.pack("<I", 4999)), "checksum is wrong"),
    "packed-short": (patched(DEFLATED, 20, struct.pack("<I", 99)), "compressed data is invalid"),
    "packed-long": (patched(DEFLATED, 20, struct.pack("<I", 1 << 30)), "runs past the end"),
    "two-sizes": (patched(STORED, 24, struct.pack("<I", 5001)), "two sizes"),
    # zipfile cannot encrypt, so this has only the flag that says so.
    "encrypted": (patched(DEFLATED, 8, b"\x01"), "encrypted; extract it first"),
    "bzip2": (pack({"a": b"x"}, ZIP_BZIP2), "12 (BZIP2) is not supported"),
}


@pytest.mark.parametrize(("archive", "complaint"), BROKEN.values(), ids=BROKEN)
def test_an_unreadable_archive_is_refused_by_its_cause(plugbay, fs, archive, complaint):
    Path("t.zip").write_bytes(archive)
    message = plugbay.fails(*fs, "cp", "zip://t.zip!/a", "copied")
    assert "zip://t.zip!/a" in message and complaint in message
    assert not Path("copied").exists()


@pytest.fixture
def cat(plugbay, fs, tmp_path):
    """Starts `fs cat` with pipes, so that a test can act while it runs."""

    def start(*uris):
        command, pipe = [plugbay.executable, *fs, "cat", *uris], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env={"HOME": str(tmp_path)})

    return start


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_archive_that_is_replaced_between_calls_is_read_afresh(cat, nested, in_place):
    def archive(members):
        inner = pack(members, ZIP_STORED)
        return pack({"i.zip": inner}, ZIP_STORED) if nested else inner

    uri = "zip://zip://t.zip!/i.zip!/a" if nested else "zip://t.zip!/a"
    Path("t.zip").write_bytes(archive({"a": b"old", "b": b"xxx"}))
    with cat(uri, "-", uri) as process:
        assert process.stdout.read(3) == b"old"
        # The same size, with the member at another offset.
        written = Path("t.zip" if in_place else "next.zip")
        written.write_bytes(archive({"b": b"yyy", "a": b"new"}))
        os.replace(written, "t.zip")
        process.stdin.close()
        assert process.stdout.read() == b"new"
    assert process.returncode == 0


def test_a_large_member_is_read_in_bounded_memory(cat):
    block, count = bytes(1 << 20), 256
    with ZipFile("t.zip", "w", ZIP_DEFLATED, compresslevel=1) as z, z.open("a", "w") as member:
        for _ in range(count):
            member.write(block)
    with cat("zip://t.zip!/a", "-") as process:
        assert all(process.stdout.read(len(block)) == block for _ in range(count))
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) << 10
    print(f"peak memory: {peak >> 20} MiB")
    assert process.returncode == 0 and peak < 48 << 20


@both_methods
def test_a_model_runs_with_its_weights_and_input_in_an_archive(plugbay, fs, method):
    generator = np.random.default_rng(0)
    x, w, b = (generator.random(shape, np.float32) for shape in [(3, 400), (400, 500), (500,)])
    built = model([node("Gemm", "x w b", "y")], {"x": x}, ["y"], {"w": w, "b": b})
    onnx.save(built, "m.onnx", save_as_external_data=True, location="weights.bin")
    np.save("x.npy", x)
    with ZipFile("t.zip", "w", method) as archive:
        for name in ("m.onnx", "weights.bin", "x.npy"):
            archive.write(name, f"v1/{name}")
            os.remove(name)
    given = "--input", "x=zip://t.zip!/v1/x.npy"
    outcome = plugbay.run("zip://t.zip!/v1/m.onnx", {}, *fs[:2], *given)
    np.testing.assert_allclose(outcome.outputs["y"], x @ w + b, rtol=1e-5)


@both_methods
@pytest.mark.parametrize("bucket", ["gs", "s3"], indirect=True)
def test_an_archive_on_a_store_is_unpacked_and_its_model_run(plugbay, fs, bucket, method):
    x, w = (np.random.default_rng(0).random(shape, np.float32) for shape in [(3, 800), (800, 500)])
    built = model([node("MatMul", "x w", "y")], {"x": x}, ["y"], {"w": w})
    archive = pack({**TREE, "m.onnx": built.SerializeToString()}, method)
    bucket.put("t.zip", archive)
    ZipFile(io.BytesIO(archive)).extractall("want")
    remote, root = plugbay.using(bucket.variables()), f"zip://{bucket / 't.zip'}!/"
    remote(*fs, "cp", "-r", root, "got")
    assert files_in(Path("got")) == files_in(Path("want"))
    outcome = remote.run(root + "m.onnx", {"x": x}, *fs[:2])
    np.testing.assert_allclose(outcome.outputs["y"], x @ w, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "root"),
    [
        (ZIP_STORED, "zip://t.zip!/"),
        (ZIP_DEFLATED, "zip://t.zip!/"),
        (ZIP_DEFLATED, "zip://zip://outer.zip!/t.zip!/"),
    ],
)
def test_it_passes_the_check(plugbay, library, fs, method, root):
    Path("t.zip").write_bytes(archive := pack(TREE, method))
    Path("outer.zip").write_bytes(pack({"t.zip": archive}, ZIP_STORED))
    ZipFile("t.zip").extractall("want")
    passed = out_of_tree.passed_cases(plugbay, library, "--root", root, "--expect", "want")
    assert {"filesystem/zip/read/random-pieces", "filesystem/zip/list/names"} <= set(passed)
