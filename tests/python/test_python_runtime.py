"""The Python package's runtimes: plugins, options, devices and pickling."""

import errno
import logging
import pickle
import shutil

import pytest

import plugbay as pb
from command import built

QUEUE = built("libplugbay_fixture_queue.so")


def loaded(runtime):
    return {plugin.name: plugin for plugin in runtime.plugins() if plugin.status == "loaded"}


def test_the_default_runtime_is_made_once_and_has_the_cpu():
    assert pb.default_runtime() is pb.default_runtime()
    assert {"cpu", "posix"} <= {plugin.name for plugin in pb.plugins()}
    assert ("cpu:0", "cpu") in [(device.name, device.plugin) for device in pb.devices()]


def test_a_named_plugin_loads_with_its_options():
    runtime = pb.Runtime(plugins=[QUEUE], options={"queue.delay_us": 20}, discover=False)
    queue = loaded(runtime)["queue"]
    assert (queue.path, queue.source, queue.device_kinds) == (QUEUE, "explicit", ["queue"])
    assert queue.options["delay_us"].value == "20"
    assert "queue:0" in [device.name for device in runtime.devices()]
    assert repr(runtime) == "<plugbay.Runtime with queue, cpu, posix>"


def test_a_plugin_that_cannot_load_raises_what_open_would(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.so") as raised:
        pb.Runtime(plugins=[tmp_path / "absent.so"])
    assert raised.value.errno == errno.ENOENT
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(ValueError, match=r"text\.so: not a shared library"):
        pb.Runtime(discover=False).load_plugin(tmp_path / "text.so")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"plugins": "a.so"}, TypeError, r"plugins=\['a.so'\]"),
        ({"options": {"endpoint": "x"}}, ValueError, "PLUGIN.KEY"),
        ({"options": {"cpu.a": None}}, TypeError, "is a NoneType"),
        ({"options": {"cpo.a": 1}}, ValueError, '"cpo", which is not loaded'),
        ({"threads": 0}, ValueError, "at least 1"),
        ({"threads": 5000}, ValueError, "at most 1024"),
        ({"placement": "move"}, ValueError, '"copy", "warn" or "refuse"'),
    ],
)
def test_a_wrong_setting_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pb.Runtime(discover=False, **arguments)


def test_a_broken_plugin_that_is_discovered_is_listed_and_logged(tmp_path, monkeypatch, caplog):
    (tmp_path / "broken.so").write_bytes(b"")
    monkeypatch.setenv("PLUGBAY_PLUGIN_PATH", str(tmp_path))
    with caplog.at_level(logging.INFO, "plugbay"):
        [refused] = [plugin for plugin in pb.Runtime().plugins() if plugin.status == "refused"]
    assert refused.path == tmp_path / "broken.so"
    assert "empty" in refused.notes[0]
    assert any("broken.so" in message for message in caplog.messages)


def test_a_runtime_reaches_another_process_with_its_plugins(python, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.copy(QUEUE, "queue.so")
    runtime = pb.Runtime(discover=False)
    assert runtime.load_plugin("queue.so", {"delay_us": 7}) == "queue"
    code = f"""
import pickle
first, second = (pickle.loads({pickle.dumps(runtime)!r}) for _ in range(2))
print(first is second, first, first.plugins()[0].options["delay_us"].value)
"""
    assert python("-c", code).stdout == "True <plugbay.Runtime with queue, cpu, posix> 7\n"


def test_importing_the_package_loads_neither_numpy_nor_a_plugin(python):
    code = "import plugbay, sys; print('numpy' in sys.modules, open('/proc/self/maps').read())"
    shown = python("-c", code).stdout
    assert shown.startswith("False")
    assert "libplugbay_plugin_" not in shown
