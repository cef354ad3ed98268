"""A URI of any length and content is refused or shown in time that is in proportion to it.

At these lengths, work that takes the square of the length would count as a hang.
"""

import pytest

import plugbay as pb
from command import ROOT
from plugbay.fsspec import FileSystem

UNITS = ["x?#@/", "?", "?a=", "http:", "a://", "://:", "/"]


@pytest.mark.parametrize("unit", UNITS)
def test_python_refuses_one_that_is_too_long_in_a_short_message(unit):
    uri, files = "a://" + unit * (4_000_000 // len(unit)), pb.Files()
    for call in (pb.load, pb.load_checkpoint, files.stat, files.glob, files.read):
        for given in (uri, uri.encode()):
            with pytest.raises(ValueError, match="at most 32768") as caught:
                call(given)
            assert len(str(caught.value)) < 250


@pytest.mark.parametrize("start", ["https://user:", "https://host/f?", "gs://b/f?token="])
def test_the_start_that_is_shown_has_no_secret(start):
    for given in (
        start + "hunter2" * 10_000 + "@host/f",
        (start + "hunter2" * 10_000 + "@h").encode(),
    ):
        with pytest.raises(ValueError) as caught:
            pb.load(given)
        assert "hunter2" not in str(caught.value)


def test_very_many_delimiters_do_not_uncover_a_secret():
    with pytest.raises(NotImplementedError) as caught:
        pb.Files().stat("a://b/" + "?" * 30_000 + "a://user:hunter2@host")
    assert "hunter2" not in str(caught.value)


def test_fsspec_refuses_a_pattern_that_it_would_take_long_over(tmp_path):
    for count, limit in [(30_000, "256 brackets"), (1_000_000, "32768")]:
        with pytest.raises(ValueError, match=f"at most {limit}"):
            FileSystem().glob(f"{tmp_path}/{'[' * count}")


def test_the_command_refuses_one_that_is_too_long(plugbay):
    model, uri = ROOT / "examples/digits/model.onnx", "a://" + "?=" * 60_000
    for args in (["inspect", uri], ["fs", "cat", uri], ["run", model, "--input", uri]):
        message = plugbay.fails(*args)
        assert "at most 32768" in message and len(message) < 250
