"""NVRTC compiles every kernel, and the cuda plugin passes `plugbay check` on the doubles."""

import re
import shutil

import pytest

import onnx_models as models
from command import ROOT, built
from cuda_double import complaints, take_report
from store_double import check, failures

PLUGIN = "libplugbay_plugin_cuda.so"


def test_nvrtc_compiles_the_general_kernels_for_sm_90_and_sm_80(on_doubles, tmp_path):
    model = models.save(models.identity({"x": ("f4", [1])}), tmp_path / "m.onnx")
    cache = tmp_path / "cache"
    options = ("--option", "cuda.precompile=true", "--option", f"cuda.cache={cache}")
    for device in ("cuda:0", "cuda:1"):
        on_doubles("run", model, "--random-inputs", "--device", device, *options)

    cubins = [path.read_bytes() for path in cache.glob("*.cubin")]
    sources = list((ROOT / "plugins/cuda/kernels").glob("*.cu"))
    # These are compiled for a model's sizes, and their own tests run them on both devices.
    sources = [it for it in sources if it.stem not in ("attention", "decode", "packed_product")]
    assert sources
    for source in sources:
        # The stand-in for NVRTC puts the source and the options after each cubin.
        own = [cubin for cubin in cubins if source.read_bytes() in cubin]
        hopper, ampere = (sum(b"=sm_%d\0" % n in cubin for cubin in own) for n in (90, 80))
        assert hopper == ampere > 0, source.name
    # Spares the other tests from compiling them again.
    shutil.copytree(cache, on_doubles.variables["PLUGBAY_CUDA_CACHE"], dirs_exist_ok=True)


def test_it_passes_plugbay_check(on_doubles):
    # With this little memory, the check also fills the device.
    small = on_doubles.using(CUDA_DOUBLE_MEMORY_MIB="512")
    report = check(small, built(PLUGIN), "--timeout", 300, timeout=1800)
    assert not failures(report)
    skipped = [case["name"] for case in report["cases"] if case["status"] == "skipped"]
    assert [name for name in skipped if not re.search("host-memory|4-gib|in-place", name)] == []


@pytest.mark.slow
def test_copies_take_offsets_past_4_gib(on_doubles):
    roomy = on_doubles.using(CUDA_DOUBLE_MEMORY_MIB="32768")
    assert check(roomy, built(PLUGIN), "--case", "device/cuda/offsets-past-4-gib")["passed"] == 1


def test_peer_copies_work_with_and_without_peer_access(on_doubles, tmp_path):
    for peers in ("yes", "no"):
        case = ("--case", "device/cuda/copy-from-another-device")
        assert check(on_doubles.using(CUDA_DOUBLE_PEERS=peers), built(PLUGIN), *case)["passed"] == 1
        counts = take_report(tmp_path / "cuda-report")
        assert counts["cuMemcpyPeerAsync"] and not complaints(counts)
        assert bool(counts["cuCtxEnablePeerAccess"]) == (peers == "yes")
