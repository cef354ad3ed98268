"""The Rust declarations of TensorFlow's structs agree with the header in its wheel."""

import re
import subprocess

import pytest

from command import ROOT
from tensorflow_tools import compile_cpp

SOURCE = ROOT / "host/tensorflow/src/abi.rs"
SCALARS = {"c_char": "char", "c_int": "int", "c_void": "void", "usize": "size_t"}
SCALARS |= {"i64": "int64_t", "u64": "uint64_t"}


def in_cpp(rust):
    """A Rust type, spelt in C++."""
    if slot := re.fullmatch(r'Option<unsafe extern "C" fn\((.*?),? ?\)(?: -> (.*?))?,? ?>', rust):
        arguments = ", ".join(in_cpp(one.strip()) for one in slot[1].split(","))
        return f"{in_cpp(slot[2] or 'c_void')} (*)({arguments})"
    if pointer := re.fullmatch(r"\*(const|mut) (.*)", rust):
        return f"{in_cpp(pointer[2])} {pointer[1].replace('mut', '')}*"
    return SCALARS.get(rust, rust)


def fields(source):
    """The struct, name and type of each public field."""
    for struct, body in re.findall(r"pub struct (\w+) \{(.*?)\n\}", source, re.S):
        for field in body.split("pub ")[1:]:
            name, kind = " ".join(field.split()).removesuffix(",").split(": ", 1)
            yield struct, name, kind.replace("< ", "<")


def compare(source, folder):
    """Compiles an assertion of each offset, size and type that rustc gives `source`."""
    declared = list(fields(source))
    assert len(declared) == len(re.findall(r"^    pub \w+:", source, re.M)) > 0
    lines = [
        f'println!("static_assert(offsetof({struct}, {name}) == {{}});",'
        f"std::mem::offset_of!({struct}, {name}));"
        for struct, name, _ in declared
    ]
    for struct in dict.fromkeys(struct for struct, _, _ in declared):
        # Only the start of this table is declared.
        is_start = struct == "TF_FilesystemOps"
        size = f"offsetof({struct}, flush_caches)" if is_start else f"sizeof({struct})"
        lines.append(f'println!("static_assert({size} == {{}});", size_of::<{struct}>());')
    for table in ("FILESYSTEM", "RANDOM_ACCESS_FILE", "WRITABLE_FILE", "READ_ONLY_MEMORY_REGION"):
        lines.append(f'println!("static_assert(TF_{table}_OPS_ABI == {{VERSION}});");')
    (folder / "layout.rs").write_text(f"{source}\nfn main() {{{''.join(lines)}}}")
    subprocess.run(["rustc", "--edition=2024", "-Awarnings", "layout.rs"], cwd=folder, check=True)
    (folder / "layout.cpp").write_text(
        "#include <type_traits>\n"
        '#include "tensorflow/c/experimental/filesystem/filesystem_interface.h"\n'
        + subprocess.check_output([folder / "layout"], text=True)
        + "".join(
            f"static_assert(std::is_same_v<decltype({struct}::{name}), {in_cpp(kind)}>);\n"
            for struct, name, kind in declared
        )
    )
    compile_cpp(folder / "layout.cpp", folder / "layout.o", "-c")


def test_every_offset_size_and_type_is_the_headers(tensorflow_installed, tmp_path):
    compare(SOURCE.read_text(), tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("pub tell:", "pub _tell:", "_tell"),
        ("pub length: i64", "pub length: u64", "is_same"),
        (
            "pub num_schemes: usize,",
            "_extra: u64,\n    pub num_schemes: usize,",
            "static assertion",
        ),
    ],
)
def test_a_planted_difference_is_seen(tensorflow_installed, tmp_path, capfd, old, new, complaint):
    with pytest.raises(subprocess.CalledProcessError, match=r"g\+\+"):
        compare(SOURCE.read_text().replace(old, new), tmp_path)
    assert complaint in capfd.readouterr().err
