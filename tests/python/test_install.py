"""`plugbay install` lets in only plugins that load, and `uninstall` gets any of them out."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from command import ROOT, built

# A plugin with one kind of device, which runs a statement when it loads and another when it lists.
SOURCE = """
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "plugbay.h"

int beside(void);

static PlugbayError *list(void *state, const PlugbayHost *host, const PlugbayDeviceSink *sink) {
    ON_LIST;
    sink->add(sink, &(PlugbayDeviceInfo){.struct_size = sizeof(PlugbayDeviceInfo)});
    return NULL;
}

PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    ON_INIT;
    PlugbayPlugin plugin = {sizeof plugin, PLUGBAY_ABI_MAJOR, 0, PLUGBAY_STR(NAME),
                            PLUGBAY_STR(VERSION)};
    void *unused = abort;
    PlugbayDeviceKind kind = {sizeof kind, PLUGBAY_STR(KIND), .list = list, .open = unused,
                              .allocate = unused, .deallocate = unused, .write = unused,
                              .read = unused};
    PlugbayError *error = host->declare(host, &plugin);
    return error ? error : host->register_device(host, &kind);
}
"""

CRASH = "*(volatile int *)8 = 0"
FAIL = 'return host->error(PLUGBAY_CODE_UNAVAILABLE, plugbay_str("no driver"))'


@pytest.fixture
def make(tmp_path):
    def compile_plugin(file, name="npu", version="1", kind=None, init="", listing="", link=()):
        macros = {"NAME": f'"{name}"', "VERSION": f'"{version}"', "KIND": f'"{kind or name}"'}
        macros |= {"ON_INIT": init, "ON_LIST": listing}
        command = ["gcc", "-shared", "-fPIC", f"-I{ROOT}/plugin-api/include", "-xc", "-"]
        command += [f"-D{key}={value}" for key, value in macros.items()]
        subprocess.run(
            [*command, "-o", file, *link], input=SOURCE, text=True, cwd=tmp_path, check=True
        )
        return tmp_path / file

    return compile_plugin


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "home/data/plugbay/plugins"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*")}


def versions(plugbay):
    mine = [plugin for plugin in plugbay.json("plugins") if plugin["source"] == "user-folder"]
    return {plugin["name"]: plugin["version"] for plugin in mine}


def test_an_installed_plugin_outlives_its_original(plugbay, make, folder):
    original = make("any name.so", init='puts("noise")')
    said = plugbay("install", "any name.so")
    file = folder / "libplugbay_plugin_npu.so"
    assert (said.stdout, said.stderr) == (f"Installed npu 1 as {file}\n  device npu:0\n", "")
    assert contents(folder) == {file.name: original.read_bytes()}
    original.unlink()
    assert "npu:0" in plugbay("devices").stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"init": FAIL}, "no driver"),
        ({"init": CRASH}, "SIGSEGV"),
        ({"init": 'fputs("bad luck", stderr); abort()'}, "bad luck"),
        ({"init": "exit(0)"}, "ended the process"),
        ({"init": "atexit(abort)"}, "SIGABRT"),
        ({"init": "for (;;) pause()"}, "still loading after 3 s"),
        ({"init": "beside()"}, "undefined symbol"),
        ({"listing": "raise(SIGSEGV)"}, "SIGSEGV"),
    ],
)
def test_a_broken_plugin_is_refused_and_the_old_one_stays(plugbay, make, folder, fault, words):
    plugbay("install", make("good.so"))
    before = contents(folder)
    make("bad.so", version="2", **fault)
    message = plugbay.fails("install", "bad.so", "--timeout", 3)
    assert "cannot install bad.so" in message and words in message
    assert contents(folder) == before


def test_what_is_no_plugin_is_refused_and_nothing_is_made(plugbay, make, tmp_path):
    (tmp_path / "text.so").write_text("hello")
    (tmp_path / "cut.so").write_bytes(make("whole.so").read_bytes()[:3000])
    (tmp_path / "empty").mkdir()
    assert "not a shared library" in plugbay.fails("install", "text.so")
    assert "truncated" in plugbay.fails("install", "cut.so")
    assert "does not exist" in plugbay.fails("install", "absent.so")
    assert "no Cargo.toml or Makefile" in plugbay.fails("install", "empty")
    assert not (tmp_path / "home").exists()


def test_a_plugin_that_needs_a_library_beside_it_is_refused(plugbay, make, folder, tmp_path):
    helper = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libbeside.so"]
    subprocess.run(helper, input=b"int beside(void) { return 0; }", check=True)
    make("p.so", init="beside()", link=["-L.", "-lbeside", "-Wl,-rpath,$ORIGIN"])
    message = plugbay.fails("install", "p.so")
    assert "loads where it is" in message and "libbeside.so" in message
    assert contents(folder) == {}


def test_a_device_with_no_driver_is_installed_with_the_reason(plugbay, make):
    assert "no driver" in plugbay("install", make("p.so", listing=FAIL)).stdout
    assert versions(plugbay) == {"npu": "1"}


def test_a_new_version_leaves_the_old_file_whole_for_its_users(plugbay, make, folder):
    old = make("old.so")
    plugbay("install", old)
    with (folder / "libplugbay_plugin_npu.so").open("rb") as in_use:
        assert "replacing" in plugbay("install", make("new.so", version="2")).stdout
        assert in_use.read() == old.read_bytes()
    plugbay("install", folder / "libplugbay_plugin_npu.so")
    assert versions(plugbay) == {"npu": "2"}


@pytest.mark.parametrize(
    ("file", "init"), [("by-hand.so", ""), ("libplugbay_plugin_npu.so", CRASH)]
)
def test_a_copied_or_crashing_old_version_is_replaced(plugbay, make, folder, file, init):
    folder.mkdir(parents=True)
    make(folder / file, init=init)
    plugbay("install", make("new.so", version="2"))
    assert versions(plugbay) == {"npu": "2"}


def test_a_conflict_is_refused_with_the_way_out(plugbay, make):
    plugbay("install", make("a.so", name="first", kind="npu"))
    rival = make("b.so", name="second", kind="npu")
    message = plugbay.fails("install", rival)
    assert "the device kind npu" in message and "`plugbay uninstall first`" in message
    assert versions(plugbay) == {"first": "1"}
    plugbay("uninstall", "first")
    plugbay("install", rival)


def test_another_plugins_file_is_not_overwritten(plugbay, make, folder):
    folder.mkdir(parents=True)
    make(folder / "libplugbay_plugin_npu.so", name="other")
    assert "`plugbay uninstall other`" in plugbay.fails("install", make("p.so"))
    assert versions(plugbay) == {"other": "1"}


def test_of_rivals_that_are_installed_at_once_one_wins(plugbay, make):
    rivals = [make(f"{name}.so", name=name, kind="npu") for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(lambda file: plugbay.attempt("install", file).returncode, rivals)
    assert sorted(statuses) == [0, 1, 1, 1]
    assert len(versions(plugbay)) == 1


def test_what_a_killed_install_leaves_is_not_loaded_and_is_cleared(plugbay, make, folder):
    # Only the copy is loaded once the folder exists, and it kills the command that is trying it.
    kill = f'if (!access("{folder}", F_OK)) kill(getppid(), SIGKILL)'
    assert plugbay.attempt("install", make("p.so", init=kill)).returncode == -9
    assert len(contents(folder)) == 1 and versions(plugbay) == {}
    plugbay("install", make("p.so"))
    assert list(contents(folder)) == ["libplugbay_plugin_npu.so"]


def test_taking_a_built_in_plugins_place_is_said(plugbay, make):
    assert "the device kind cpu went to" in plugbay("install", make("p.so", kind="cpu")).stderr


@pytest.mark.parametrize(
    ("recipe", "words"),
    [("false", "make failed"), ("true", "no shared library"), ("touch a.so b.so", "several")],
)
def test_a_project_must_build_one_library(plugbay, tmp_path, recipe, words):
    (tmp_path / "Makefile").write_text(f"all:\n\t{recipe}\n")
    done = plugbay.attempt("install", ".")
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr.splitlines()[-1]


def test_a_plugin_that_has_begun_to_crash_is_uninstalled(plugbay, make, folder):
    plugbay("install", make("p.so", init=f'if (!access("trouble", F_OK)) {CRASH}'))
    (plugbay.folder / "trouble").touch()
    assert plugbay.attempt("plugins").returncode != 0
    assert "does not load" in plugbay("install", make("q.so", name="other")).stderr
    plugbay("uninstall", "npu")
    assert versions(plugbay) == {"other": "1"}


def test_a_file_copied_by_hand_goes_by_its_plugins_name_or_its_own(plugbay, make, folder):
    folder.mkdir(parents=True)
    make(folder / "a.so")
    make(folder / "crasher.so", init=CRASH)
    assert "npu, crasher.so" in plugbay.fails("uninstall", "npv")
    plugbay("uninstall", "npu")
    plugbay("uninstall", "crasher.so")
    assert contents(folder) == {}


def test_uninstall_touches_nothing_outside_the_folder(plugbay, make, folder, tmp_path):
    assert "not installed" in plugbay.fails("uninstall", "npu")
    assert not (tmp_path / "home").exists()

    folder.mkdir(parents=True)
    outside = make(folder.parent / "outside.so")
    (folder / "libplugbay_plugin_npu.so").symlink_to(outside)
    for name in ["../outside.so", outside, "", "..", "cpu"]:
        assert "not installed" in plugbay.fails("uninstall", name)
    plugbay("uninstall", "npu")
    assert outside.exists() and built("libplugbay_plugin_cpu.so").exists()
    assert not any(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_named(plugbay, make, folder):
    folder.parent.mkdir(parents=True)
    shutil.copy(make("p.so"), folder)
    assert f"cannot change {folder}" in plugbay.fails("install", "p.so")
