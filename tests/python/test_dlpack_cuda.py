"""DLPack on CUDA, with tests/capi/cuda.c as the other library, on the driver's double."""

from dataclasses import replace

import pytest

from cuda_double import complaints, take_report, wheel
from embedding import PROGRAMS


@pytest.fixture(scope="module")
def program(release, cuda_doubles, tmp_path_factory):
    driver = [cuda_doubles.driver / "libcuda.so.1", f"-Wl,-rpath,{cuda_doubles.driver}"]
    headers = ["-isystem", wheel("nvidia-cuda-runtime", "include")]
    return release.compile(PROGRAMS / "cuda.c", tmp_path_factory.mktemp("cuda"), *headers, *driver)


@pytest.fixture
def partner(program, on_doubles):
    return replace(on_doubles, executable=program)


def test_an_import_is_read_in_place_after_its_producer_and_before_its_deleter(partner):
    partner("import")


def test_late_faults_and_what_cannot_be_shared_are_errors(partner):
    partner("refusals")


@pytest.mark.parametrize("stream", ["default", "legacy", "per-thread", "named"])
def test_a_consumer_waits_for_an_export_and_its_reuse_waits_for_the_consumer(
    partner, stream, tmp_path
):
    partner(stream)
    counts = take_report(tmp_path / "cuda-report")
    assert not complaints(counts)
    assert counts["cuCtxSynchronize"] == (stream == "named")


def test_with_no_stream_nothing_is_ordered(partner, tmp_path):
    partner("unordered")
    counts = take_report(tmp_path / "cuda-report")
    assert not complaints(counts) and counts["cuStreamWaitEvent"] == 0
