"""Plugins that packages declare as entry points, as the library and its command see them."""

import importlib.metadata
import json
import shutil
import subprocess

import pytest

import staging

LIBRARY = "libplugbay_plugin_toy.so"
REPORT = """if True:
    import json, plugbay
    plugins = plugbay.plugins()
    rows = [{"name": p.name, "path": str(p.path), "source": p.source, "status": p.status,
             "notes": p.notes} for p in plugins]
    json.dump(rows, open("report", "w"))
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def python(python, site):
    return python.using(PYTHONPATH=f"{staging.FOLDER}:{site}")


@pytest.fixture(params=["library", "command"])
def packaged(request, python):
    """Lists the plugins of packages."""

    def report():
        if request.param == "command":
            plugins = python.json("-m", "plugbay", "plugins")
        else:
            python("-c", REPORT)
            plugins = json.loads((python.folder / "report").read_text())
        assert {"cpu", "gcs"} <= {it["name"] for it in plugins if it["status"] == "loaded"}
        return [it for it in plugins if it["source"] == "package"]

    return report


def install(site, name, value, code=None, library=None):
    """Lays a package out as pip does, and gives its folder."""
    metadata, folder = site / f"{name}-1.0.dist-info", site / name
    metadata.mkdir(parents=True)
    (metadata / "entry_points.txt").write_text(f"[plugbay.plugins]\n{name} = {value}\n")
    folder.mkdir()
    if code is not None:
        (folder / "__init__.py").write_text(code)
    if library is not None:
        shutil.copy(library, folder / LIBRARY)
    return folder


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ("toy", None),
        ("toy", "raise SystemExit('a package that is only named is not imported')"),
        ("toy:FILE", f"FILE = {LIBRARY!r}"),
        ("toy : find [gpu]", f"print('noise'); find = lambda: [__path__[0] + '/{LIBRARY}']"),
    ],
)
def test_an_entry_point_names_a_folder_a_path_or_a_function(packaged, site, c_device, value, code):
    folder = install(site, "toy", value, code, c_device)
    found = [(it["path"], it["status"]) for it in packaged()]
    assert found == [(str(folder / LIBRARY), "loaded")]


def test_each_broken_package_is_shown_with_its_reason_and_stops_no_other(packaged, site, c_device):
    cases = {
        "absent": ("nowhere", None, "No module named 'nowhere'"),
        "bare": ("bare", "", "libplugbay_plugin_*.so"),
        "blank": ("", None, "NAME = PACKAGE"),
        "exits": ("exits:x", "import sys; sys.exit(3)", "SystemExit: 3"),
        "garbled": ("../lib.so", None, "NAME = PACKAGE"),
        "lacks": ("lacks:x", "", "no attribute 'x'"),
        "lost": ("lost:x", "x = 'gone.so'", "No such file"),
        "null": ("null:x", r"x = 'a\0b'", "null character"),
        "number": ("number:x", "x = 7", "not int"),
        "raises": ("raises:x", r"def x(): raise OSError('no\n\0 \ud800driver')", "driver"),
        "reenters": ("reenters:x", "import plugbay; x = plugbay.devices", "must not use a runtime"),
        "syntax": ("syntax:x", "x = = 1", "SyntaxError"),
    }
    for name, (value, code, _) in cases.items():
        install(site, name, value, code)
    cut = install(site, "cut", "cut") / LIBRARY
    cut.write_bytes(c_device.read_bytes()[:2000])
    install(site, "toy", "toy", library=c_device)

    found = {it["path"].removeprefix(f"{site}/").split("/")[0]: it for it in packaged()}
    found = {name.removesuffix("-1.0.dist-info"): it for name, it in found.items()}
    assert found.pop("toy")["status"] == "loaded"
    reasons = {"cut": "truncated", **{name: case[2] for name, case in cases.items()}}
    assert found.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert found[name]["status"] == "refused" and reason in found[name]["notes"][0]


def test_asking_for_what_a_broken_package_had_gives_its_reason(python, site):
    install(site, "npu", "npu:x", "raise ImportError('no libnpu')")
    assert "no libnpu" in python.fails("-m", "plugbay", "fs", "ls", "npu://x")
    python(
        "-c",
        "import plugbay, sys; plugbay.Runtime(discover=False); assert 'npu' not in sys.modules",
    )


def test_the_entry_points_are_those_that_importlib_reads(site, tmp_path, monkeypatch):
    from plugbay import _packages

    texts = {
        "site/a_b-1.0.dist-info": "[b]\nx = no\n\n[plugbay.plugins]\r\n# c\r\n y=one \r\nz = two",
        "site/old.egg-info": "[plugbay.plugins]\nx = three\n[plugbay.plugins.more]\nx = no\n",
        "site/none-1.dist-info": "[console_scripts]\nx = no:main\n",
        "later/A.B-2.0.dist-info": "[plugbay.plugins]\nx = shadowed\n",
        "later/c-1.dist-info": "[plugbay.plugins]\nx = four:f\n",
    }
    for folder, text in texts.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "entry_points.txt").write_text(text)
    monkeypatch.setattr("sys.path", [str(site), str(tmp_path / "absent"), str(tmp_path / "later")])
    expected = sorted(it.value for it in importlib.metadata.entry_points(group="plugbay.plugins"))
    ours = sorted(line.partition("=")[2].strip() for _, line in _packages._declarations())
    assert ours == expected == ["four:f", "one", "three", "two"]


def test_the_working_directory_is_not_searched(packaged, python, c_device):
    install(python.folder, "toy", "toy", library=c_device)
    assert packaged() == []


def test_the_command_ends_quietly_when_its_reader_goes(python, plugbay):
    def status(runner, *args):
        command = [runner.executable, *args, "fs", "cat", "/dev/zero"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=runner.environment(), **pipes) as child:
            child.stdout.read(1)
            child.stdout.close()
            return child.wait(), child.stderr.read()

    assert status(python, "-m", "plugbay") == status(plugbay)
