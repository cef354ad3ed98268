"""Runtimes: making them, the default one, and sending them to other processes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from plugbay import _native, _packages
from plugbay._native import Device
from plugbay._reports import DeviceInfo, OptionInfo, PluginInfo
from plugbay._secrets import guard_option

Location: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
OptionValue: TypeAlias = str | int | float | bool | os.PathLike[str]
Policy: TypeAlias = Literal["copy", "warn", "refuse"]


class Added(NamedTuple):
    """A call of `load_plugin`."""

    path: str
    options: tuple[tuple[str, str], ...]
    isolated: bool = False


class Settings(NamedTuple):
    """All that it takes to make a runtime again."""

    plugins: tuple[str, ...]
    options: tuple[tuple[str, str, str], ...]
    threads: int | None
    discover: bool
    placement: Policy
    synchronous: bool
    pickle_secrets: bool
    added: tuple[Added, ...] = ()
    isolated_plugins: tuple[str, ...] = ()


class Runtime(_native.Runtime):
    """A set of loaded plugins, with the devices and filesystems that they bring.

    A plugin is native code that runs with all the rights of the process. A runtime pickles as
    its arguments and the plugins that were added since.

    Args:
        plugins: Files to load, ahead of any that are discovered.
        isolated_plugins: The same, each in a child process. If one crashes or hangs, the calls in
            flight fail, and its devices can be opened again. That is no sandbox.
        options: Plugins' options, as in `{"gcs.endpoint": "http://localhost:9023"}`.
        threads: How many threads an op may use. By default, one for each core.
        discover: Whether to load the installed plugins too. `cpu` and `posix` are always there.
        placement: What an eager op does with an input on another device. See `placement`.
        synchronous: Whether every op is waited for. See `synchronous`.
        pickle_secrets: Whether pickles of it, and of its files, models and tensors, hold secret
            options and signed URLs. Otherwise what needs one fails where it is unpickled.
    """

    __module__ = "plugbay"
    _settings: Settings

    def __new__(
        cls,
        *,
        plugins: Iterable[Location] = (),
        isolated_plugins: Iterable[Location] = (),
        options: Mapping[str, OptionValue] | None = None,
        threads: int | None = None,
        discover: bool = True,
        placement: Policy = "copy",
        synchronous: bool = False,
        pickle_secrets: bool = False,
    ) -> Self:
        paths, isolated = _files("plugins", plugins), _files("isolated_plugins", isolated_plugins)
        if threads is not None and threads < 1:
            raise ValueError(f"`threads` is {threads}, but must be at least 1, or None")
        names = {name: _split(name) for name in options or {}}
        triples = tuple((*names[name], value) for name, value in as_text(options))
        given = Settings(paths, triples, threads, discover, placement, synchronous, pickle_secrets)
        return cls._of(given._replace(isolated_plugins=isolated))

    @classmethod
    def _of(cls, settings: Settings) -> Self:
        self = super().__new__(cls, settings, _packages.find() if settings.discover else [])
        self._settings = settings._replace(added=())
        guarded = ((name, key, self._guard(name, key, it)) for name, key, it in settings.options)
        self._settings = self._settings._replace(options=tuple(guarded))
        for added in itertools.starmap(Added, settings.added):
            self.load_plugin(added.path, dict(added.options), isolated=added.isolated)
        return self

    def load_plugin(
        self,
        path: Location,
        options: Mapping[str, OptionValue] | None = None,
        *,
        isolated: bool = False,
    ) -> str:
        """Adds a plugin, ahead of any that was discovered, and returns its name.

        `options` have no plugin's name in front. An `isolated` plugin runs in a child process. If
        the plugin cannot load, nothing changes.
        """
        file, texts = absolute(path), as_text(options)
        name = self._load_plugin(file, texts, isolated)
        guarded = tuple((key, self._guard(name, key, text)) for key, text in texts)
        added = Added(file, guarded, isolated)
        if added not in self._settings.added:
            self._settings = self._settings._replace(added=(*self._settings.added, added))
        return name

    def _guard(self, plugin: str, key: str, value: str) -> str:
        """The value of one of a plugin's options, in the form that is fit to pickle."""
        if self._settings.pickle_secrets:
            return value
        loaded = (it for it in self.plugins() if it.status == "loaded" and it.name == plugin)
        return guard_option(next(loaded, None), key, value)

    def plugins(self) -> list[PluginInfo]:
        """Every plugin that was found or named, in order of precedence, and what became of it."""
        plugins = self._plugins()
        for plugin in plugins:
            plugin["options"] = {
                key: OptionInfo(description=description, value=value, is_secret=is_secret)
                for key, description, value, is_secret in plugin["options"]
            }
        return [PluginInfo(**plugin) for plugin in plugins]

    def devices(self) -> list[DeviceInfo]:
        """Every device, without opening any. Asking for one that is missing gives the reason."""
        return [
            DeviceInfo(name=name, plugin=plugin, description=description, total_memory=size or None)
            for name, plugin, description, size in self._devices()
        ]

    def __repr__(self) -> str:
        names = [plugin.name for plugin in self.plugins() if plugin.status == "loaded"]
        return f"<plugbay.Runtime with {', '.join(names)}>"

    def __reduce__(self) -> tuple[Callable[..., Runtime], tuple[Any, ...]]:
        return _unpickle, (self._settings,)


def absolute(path: Location) -> str:
    """A path that means the same from any working directory. `..` stays, as it may cross a link."""
    text = os.fsdecode(path)
    if text.partition("/")[0] == "~":
        text = os.path.expanduser(text)
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def _files(argument: str, given: Iterable[Location]) -> tuple[str, ...]:
    if isinstance(given, str | bytes | os.PathLike):
        raise TypeError(f"`{argument}` takes a list of files; write {argument}=[{given!r}]")
    return tuple(map(absolute, given))


def as_text(options: Mapping[str, OptionValue] | None) -> tuple[tuple[str, str], ...]:
    """Options as plugins read them."""

    def text(key: str, value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, os.PathLike):
            return absolute(value)
        if isinstance(value, str | int | float):
            return str(value)
        kind = type(value).__name__
        raise TypeError(f"the option {key!r} is a {kind}; give a str, a number, a bool or a path")

    return tuple(sorted((key, text(key, value)) for key, value in (options or {}).items()))


def _split(name: str) -> tuple[str, str]:
    plugin, _, key = name.partition(".")
    if not plugin or not key:
        raise ValueError(f'the option {name!r} must be named PLUGIN.KEY, as in "gcs.endpoint"')
    return plugin, key


# These take no lock, which a fork could leave held. In a race, `setdefault` picks one winner.
_default: dict[None, Runtime] = {}
_unpickled: dict[Settings, Runtime] = {}


def default_runtime() -> Runtime:
    """The runtime of the functions that are given none. It is made at the first call."""
    return _default.get(None) or _default.setdefault(None, Runtime())


def _unpickle(settings: Settings) -> Runtime:
    """A worker's tasks share one runtime, and with it their connections and devices."""
    for known in (_default.get(None), _unpickled.get(settings)):
        if known and known._settings == settings:
            return known
    runtime = _unpickled[settings] = Runtime._of(settings)
    return runtime


def plugins() -> list[PluginInfo]:
    """The default runtime's plugins. See `Runtime.plugins`."""
    return default_runtime().plugins()


def load_plugin(
    path: Location, options: Mapping[str, OptionValue] | None = None, *, isolated: bool = False
) -> str:
    """Adds a plugin to the default runtime. See `Runtime.load_plugin`."""
    return default_runtime().load_plugin(path, options, isolated=isolated)


def devices() -> list[DeviceInfo]:
    """The default runtime's devices. See `Runtime.devices`."""
    return default_runtime().devices()


def device(name: str = "cpu") -> Device:
    """Opens one of the default runtime's devices. See `Runtime.device`."""
    return default_runtime().device(name)


def parallel(members: Iterable[Device | str]) -> Device:
    """A device that runs each op, or each function as a whole, on all of `members` at once.

    `Device.pack` and `Device.shard` give each member its own part, and any other tensor goes to
    all of them. Nothing leaves but by `Tensor.unpack`.
    """
    if isinstance(members, str):
        raise TypeError(f"`members` takes a list of devices; write [{members!r}, ...]")
    return _native.parallel([resolve(member) for member in members])


def resolve(device: Device | str | None, runtime: Runtime | None = None) -> Device:
    """The device that an argument means."""
    if device is None or isinstance(device, str):
        return (runtime or default_runtime()).device("cpu" if device is None else device)
    if not isinstance(device, Device):
        raise TypeError(f'a device is a `Device` or a name such as "cuda:0", not {device!r}')
    if runtime not in (None, device.runtime):
        raise ValueError(f"{device} belongs to another runtime; leave `runtime` out, or use a name")
    return device
