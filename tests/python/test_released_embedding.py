"""What was written for a released plugbay_embed.h still compiles, links and means the same."""

import re

import pytest

from command import ROOT, built
from embedding import HEADER, complaints, declared, symbols

RELEASES = sorted((ROOT / "plugin-api/released").glob("*/plugbay_embed.h"))
# All that a header has beside its declarations.
FRAME = '#ifndef PLUGBAY_EMBED_H #define PLUGBAY_EMBED_H #include "plugbay.h" #ifdef __cplusplus '
FRAME += 'extern "C" { #endif #ifdef __cplusplus } #endif #endif'


def same(a, b):
    return f"__builtin_types_compatible_p(__typeof__({a}), __typeof__({b}))"


def claims_of(released):
    """C that compiles only after a header that keeps every declaration of this one."""
    rest, lines, claims = re.sub(r"//.*", "", released.read_text()), [], []

    def take(pattern):
        nonlocal rest
        found, rest = re.findall(pattern, rest), re.sub(pattern, "", rest)
        return found

    for name, value in take(r"#define (\w+) (\w+)\n"):
        claims += [f"{name} == {value}"]
    for name, body in take(r"typedef struct (\w+) \{([^}]*)\} \1;"):
        lines += [f"struct old_{name} {{{body}}};"]
        for field in re.findall(r"(\w+);", body):
            claims += [f"offsetof({name}, {field}) == offsetof(struct old_{name}, {field})"]
            claims += [same(f"(({name} *)0)->{field}", f"((struct old_{name} *)0)->{field}")]
    for name in take(r"typedef struct (\w+) \1;"):
        claims += [same(name, f"struct {name}")]
    for result, name, parameters in take(r"typedef (\w+) \(\*(\w+)\)(\([^)]*\));"):
        claims += [same(name, f"{result} (*){parameters}")]
    for result, name, parameters in take(r"(\w[\w *]*?)\b(plugbay_\w+)(\([^)]*\));"):
        claims += [same(name, result + " ".join(parameters.split()))]
    # The functions that take them are of another type without these.
    take(r"struct DL\w+;")
    assert " ".join(rest.split()) == FRAME
    return "\n".join(lines + [f'_Static_assert({claim}, "{claim}");' for claim in claims])


@pytest.mark.parametrize("released", RELEASES, ids=lambda header: header.parent.name)
def test_the_header_and_the_library_keep_all_that_was_released(released):
    assert complaints(HEADER.read_text() + claims_of(released)) == ""
    names = {function.name for function in declared(released)}
    assert "plugbay_plan_run" in names
    assert names - symbols(built("libplugbay.so"), "defined") == set()


def changed(old, new):
    header = HEADER.read_text()
    assert old in header
    return complaints(header.replace(old, new) + claims_of(RELEASES[0]))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("void plugbay_plan_free(plugbay_plan *plan);", "", "plugbay_plan_free"),
        ("uint64_t offset", "uint32_t offset", "plugbay_reader_read"),
        ("size_t plugbay_tensor_rank", "int plugbay_tensor_rank", "plugbay_tensor_rank"),
        ("(void *user, uint32_t level,", "(uint32_t level, void *user,", "plugbay_logger"),
        ("PLUGBAY_DLPACK_TO_CPU 4", "PLUGBAY_DLPACK_TO_CPU 8", "PLUGBAY_DLPACK_TO_CPU"),
        ("#define PLUGBAY_PLAN_STRICT 1", "", "PLUGBAY_PLAN_STRICT"),
        ("const char *error;", "const char *vendor, *error;", "total_memory"),
        ("int32_t rank;", "uint32_t rank;", "->rank"),
        ("const char *const *options;", "", "options"),
    ],
)
def test_a_change_is_found(old, new, named):
    assert named in changed(old, new)


def test_the_header_may_grow():
    more = "int more; } plugbay_device_info;\n#define PLUGBAY_MORE 2\nvoid plugbay_more(void);"
    assert changed("} plugbay_device_info;", more) == ""
