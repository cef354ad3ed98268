"""A first-party plugin exports its entry point alone, and imports only from the system."""

import subprocess

import pytest

from command import ROOT, built

PLUGINS = ["cpu", "cuda", "gcs", "grpc", "object_store", "openvino", "posix"]
SYSTEM = ("libc.so", "libm.so", "libgcc_s.so", "ld-linux")


def lines(*command):
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [line.split() for line in output.splitlines()]


def surface(library):
    """What it exports, and what it imports or needs that the system does not supply."""
    exports = {words[-1] for words in lines("nm", "--dynamic", "--defined-only", library)}
    imports = {
        name
        for kind, name in lines("nm", "--dynamic", "--undefined-only", library)
        if not name.partition("@")[2].startswith(("GLIBC_", "GCC_"))
        # Start-up code and Rust's standard library ask weakly for what they can do without.
        and not (kind == "w" and "plugbay" not in name.lower())
    }
    headers = lines("objdump", "--private-headers", library)
    needed = {words[1] for words in headers if words[:1] == ["NEEDED"]}
    return exports, imports | {name for name in needed if not name.startswith(SYSTEM)}


def test_every_plugin_is_listed():
    folders = {folder.name.replace("-", "_") for folder in (ROOT / "plugins").iterdir()}
    assert folders - {"libraries", "proxy", "remote"} == set(PLUGINS)


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_has_one_export_and_no_import_from_the_host(name):
    assert surface(built(f"libplugbay_plugin_{name}.so")) == ({"plugbay_plugin_init"}, set())


def test_a_stray_export_and_import_would_be_seen(tmp_path):
    source, library = tmp_path / "stray.c", tmp_path / "stray.so"
    source.write_text("void from_the_host(void); void helper(void) { from_the_host(); }")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    assert surface(library) == ({"helper"}, {"from_the_host"})
