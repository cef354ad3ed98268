"""Imports run one way: down the table in docs/architecture.md, and from the host to plugins."""

import re
import tomllib

from command import ROOT

SOURCE = ROOT / "host/runtime/src"


def depths():
    table = (ROOT / "docs/architecture.md").read_text().split("| Module |")[1].split("\n\n")[0]
    rows = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}


def imported(code):
    """The top-level modules that some code names, directly or through the crate's exports."""
    exports = re.findall(r"^pub use (\w+)::([^;]*);", (SOURCE / "lib.rs").read_text(), re.MULTILINE)
    homes = {name: module for module, names in exports for name in re.findall(r"\w+", names)}
    code = re.sub(r"//.*", "", code.split("#[cfg(test)]\nmod tests {")[0])
    paths = re.findall(r"\bcrate::(\{[^;]*\}|\w+)", code)
    heads = re.sub(r"::(\{[^}]*\}|\w+)", "", " ".join(paths))
    return {homes.get(name, name) for name in re.findall(r"\w+", heads)}


def test_an_import_is_found_however_it_is_spelled():
    code = "use crate::{Runtime, fs::{Files, Uri}};\nfn f() { crate::ops::find(); } // crate::ir"
    assert imported(code) == {"runtime", "fs", "ops"}


def test_the_runtimes_modules_import_only_from_below():
    depth = depths()
    assert {entry.stem for entry in SOURCE.iterdir()} - {"lib"} == depth.keys()
    files = (file for file in SOURCE.rglob("*.rs") if file.stem not in ("lib", "tests"))
    upward = [
        (str(file.relative_to(SOURCE)), module)
        for file in files
        for module in imported(file.read_text()) & depth.keys()
        if depth[module] < depth[file.relative_to(SOURCE).parts[0].removesuffix(".rs")]
    ]
    assert upward == []


def test_no_plugin_depends_on_the_host():
    def read(path):
        return tomllib.loads(path.read_text())

    host = {read(path)["package"]["name"] for path in ROOT.glob("host/**/Cargo.toml")}
    manifests = [ROOT / "plugin-api/Cargo.toml", *ROOT.glob("plugins/**/Cargo.toml")]
    assert "plugbay" in host and len(manifests) > 5
    for manifest in manifests:
        assert not host & read(manifest).get("dependencies", {}).keys(), manifest
