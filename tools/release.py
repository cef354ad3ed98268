#!/usr/bin/env python3
"""Packs what `cargo build --release` left into an archive that works wherever it is unpacked."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"

SONAME = "libplugbay.so.1"
BRIDGE = "libplugbay_tensorflow_export.so"
PLUGINS = ["cpu", "cuda", "gcs", "grpc", "object_store", "openvino", "posix"]
# Each built file, and its name in lib/plugbay. The runtime finds plugins beside the file that holds
# it, so they all share that folder, and the usual places have links. Only the plugins end in .so,
# so the folder can be put on PLUGBAY_PLUGIN_PATH.
BINARIES = {
    "plugbay": "plugbay",
    "libplugbay.so": SONAME,
    BRIDGE: f"{BRIDGE}.1",
    **{f"libplugbay_plugin_{name}.so": f"libplugbay_plugin_{name}.so" for name in PLUGINS},
}
LINKS = {
    "bin/plugbay": "../lib/plugbay/plugbay",
    f"lib/{SONAME}": f"plugbay/{SONAME}",
    "lib/libplugbay.so": SONAME,
    f"lib/{BRIDGE}": f"plugbay/{BRIDGE}.1",
}
COPIES = {
    "include/plugbay.h": "plugin-api/include/plugbay.h",
    "include/plugbay_embed.h": "host/capi/include/plugbay_embed.h",
    "include/plugbay.proto": "plugins/proxy/plugbay.proto",
    "share/doc/plugbay/LICENSE": "LICENSE",
}
COMPLETIONS = {
    "bash": "share/bash-completion/completions/plugbay",
    "zsh": "share/zsh/site-functions/_plugbay",
    "fish": "share/fish/vendor_completions.d/plugbay.fish",
}
PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: plugbay
Description: A plugin host for compute devices and filesystems
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -lplugbay
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def notices() -> str:
    """The licences of the crates that are compiled in. Each distinct text is given once."""
    tree = output("cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none")
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = ("metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple")
    holders = defaultdict(list)
    for crate in json.loads(output("cargo", *metadata))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in used:
            files = sorted(Path(crate["manifest_path"]).parent.iterdir())
            kinds = ("LICEN", "COPYING", "COPYRIGHT", "NOTICE")
            files = [f for f in files if f.is_file() and f.name.upper().startswith(kinds)]
            texts = [file.read_text(errors="replace").strip() for file in files]
            for text in texts or [f"Licensed under {crate['license']}."]:
                holders[text].append(f"{crate['name']} {crate['version']}")
    rule = "=" * 80
    return "".join(f"{rule}\n{', '.join(by)}\n{rule}\n\n{text}\n\n" for text, by in holders.items())


def stage(folder: Path, version: str) -> None:
    def place(name: str) -> Path:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    for built, name in BINARIES.items():
        output("strip", "--strip-debug", "-o", place(f"lib/plugbay/{name}"), RELEASE / built)
    for name, target in LINKS.items():
        place(name).symlink_to(target)
    for name, source in COPIES.items():
        shutil.copyfile(ROOT / source, place(name))
    for shell, name in COMPLETIONS.items():
        place(name).write_text(output(RELEASE / "plugbay", "completions", shell))
    place("lib/pkgconfig/plugbay.pc").write_text(PKG_CONFIG.format(version=version))
    place("share/doc/plugbay/THIRD-PARTY").write_text(notices())


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """The member, whoever built it and with whatever umask."""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = RELEASE.parent / "dist"
    parser.add_argument(
        "folder", nargs="?", type=Path, default=default, help="default: target/dist"
    )
    folder = parser.parse_args().folder.absolute()
    if missing := [name for name in BINARIES if not (RELEASE / name).exists()]:
        sys.exit(f"{RELEASE} lacks {', '.join(missing)}; run `cargo build --release`")

    version = output(RELEASE / "plugbay", "--version").split()[-1]
    name = f"plugbay-{version}-{platform.machine()}-linux"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        staged, packed = Path(scratch, name), Path(scratch, f"{name}.tar.gz")
        stage(staged, version)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(staged, name, filter=anonymous)
        print(packed.replace(folder / packed.name))


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"tools/release.py: {error}")
