"""What `plugbay.Files` has written after Ctrl-C, and in encodings that mark their start."""

import signal
import subprocess

import pytest

import plugbay as pb
from command import HANG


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
