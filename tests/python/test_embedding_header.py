"""plugbay_embed.h and libplugbay agree: the C compiler compares the header with the Rust source."""

import re

import pytest

from command import ROOT, built
from embedding import HEADER, complaints, declared, dlpack_header, symbols

SOURCE = "".join(path.read_text() for path in sorted((ROOT / "host/capi/src").glob("*.rs")))

NAMES = {
    "Status": "PlugbayError *",
    "Text": "char const *",
    "Texts": "char const * const *",
    "Option<PlugbayInit>": "PlugbayInit",
    "Option<Logger>": "plugbay_logger",
    "c_char": "char",
    "c_int": "int",
    "c_void": "void",
    "f64": "double",
    "usize": "size_t",
    "": "void",
}
# The first that fits translates a Rust type, with `{}` for the translation of the part inside.
SHAPES = [
    (r"\*const (.+)|Option<&(?!mut )(.+)>", "{} const *"),
    (r"\*mut (.+)|Option<&mut (.+)>|Option<Box<(.+)>>", "{} *"),
    (r"Out<(.+)>", "{} * *"),
    (r"MaybeUninit<(.+)>", "{}"),
]


def in_c(rust):
    rust = re.sub(r"'\w+ ", "", rust.strip())
    if rust in NAMES:
        return NAMES[rust]
    for pattern, spelling in SHAPES:
        if match := re.fullmatch(pattern, rust):
            return spelling.format(in_c(match[match.lastindex]))
    if match := re.fullmatch(r"([iu])(\d+)", rust):
        return f"{match[1].strip('i')}int{match[2]}_t"
    if rust.startswith(("Plugbay", "DL")):
        return f"struct {rust}"
    return "plugbay" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", rust)


def fields(text):
    return [tuple(map(str.strip, field.split(":"))) for field in text.split(",") if field.strip()]


def prototype(name, parameters, result):
    types = ", ".join(in_c(rust) for _, rust in fields(parameters))
    return f"{in_c(result)} {name}({types or 'void'});"


def functions(source):
    signature = r'extern "C" fn (plugbay_\w+)(?:<.*>)?\(([^)]*)\)(?: -> ([^{]+))? ?\{'
    return re.findall(signature, source)


def restated(source):
    """C that compiles after the header only if that declares what the Rust source defines."""
    lines = [prototype(*function) for function in functions(source)]
    (parameters,) = re.findall(r'type Logger = unsafe extern "C" fn\(([^)]*)\);', source)
    lines += ["typedef " + prototype("(*plugbay_logger)", parameters, "")]
    claims = []
    for name, body in re.findall(r"#\[repr\(C\)\]\nstruct (\w+) \{([^}]*)\}", source):
        members = "".join(f"{in_c(rust)} {field};" for field, rust in fields(body))
        lines += [f"typedef struct {{ {members} }} {name};"]
        claims += [f"sizeof({name}) == sizeof({in_c(name)})"]
        for field, rust in fields(body):
            claims += [f"offsetof({name}, {field}) == offsetof({in_c(name)}, {field})"]
            claims += [f"_Generic((({in_c(name)} *)0)->{field}, {in_c(rust)}: 1, default: 0)"]
    constants = re.findall(r"const (PLUGBAY_\w+): u32 = (\w+);", source)
    claims += [f"{name} == {value}" for name, value in constants]
    return "\n".join(lines + [f'_Static_assert({claim}, "{claim}");' for claim in claims])


def test_the_library_exports_what_the_header_declares_and_nothing_else():
    names = {function.name for function in declared()}
    assert symbols(built("libplugbay.so"), "defined") == names
    assert {name for name, _, _ in functions(SOURCE)} == names


def test_signatures_structs_and_constants_agree():
    text, header = restated(SOURCE), HEADER.read_text()
    assert complaints(f"#include <plugbay_embed.h>\n{text}") == ""
    unchecked = re.findall(r"#define (\w+) |^\} (\w+);", header, re.MULTILINE)
    assert [names for names in unchecked if "".join(names) not in text] == []


def test_parameters_have_the_same_names_in_the_same_order():
    in_rust = {name: [n for n, _ in fields(each)] for name, each, _ in functions(SOURCE)}
    assert {f.name: [name for _, name in f.parameters] for f in declared()} == in_rust


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("offset: u64", "offset: u32", "plugbay_reader_read"),
        (
            "fn plugbay_writer_flush(writer: Option<&mut ",
            "fn plugbay_writer_flush(w: Option<&",
            "flush",
        ),
        ("error: *const c_char,\n", "", "sizeof(DeviceInfo)"),
        ("rank: i32", "rank: u32", "->rank"),
        ("PLUGBAY_DLPACK_TO_CPU: u32 = 4", "PLUGBAY_DLPACK_TO_CPU: u32 = 8", "TO_CPU"),
    ],
)
def test_a_planted_difference_is_found(old, new, named):
    assert named in complaints(f"#include <plugbay_embed.h>\n{restated(SOURCE.replace(old, new))}")


@pytest.mark.parametrize(("compiler", "standard"), [("gcc", "c99"), ("g++", "c++11")])
@pytest.mark.parametrize("order", [1, -1])
def test_it_compiles_beside_the_other_headers(compiler, standard, order):
    headers = ["plugbay.h", "plugbay_embed.h", "plugbay_embed.h", "dlpack_abi.h"][::order]
    text = "".join(f"#include <{header}>\n" for header in headers)
    assert complaints(text, *dlpack_header(), compiler=compiler, standard=standard) == ""
