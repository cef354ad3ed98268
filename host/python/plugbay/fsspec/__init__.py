"""Every plugin's scheme as an fsspec filesystem, for pandas, pyarrow, Dask and their kin.

With no setup, `plugbay://` goes before any URI or path: `plugbay://gs://bucket/table.csv`. After
`register()`, the schemes that no other package serves work as they are.
"""

import importlib.util

import fsspec
from fsspec.registry import known_implementations

import plugbay
from plugbay.fsspec._filesystem import FileSystem, class_for

__all__ = ["FileSystem", "register"]


def register(*schemes: str, replace: bool = False) -> list[str]:
    """Lets fsspec reach schemes of the default runtime by their own names, and returns those names.

    With no argument it takes each scheme that no other package serves. To name one that another
    package serves is an error, unless `replace` is true.
    """
    served = {name for plugin in plugbay.plugins() for name in plugin.schemes} - {"file"}
    for scheme in schemes:
        if scheme not in served:
            # The runtime's own message tells which plugins did not load.
            plugbay.Files().with_options(scheme)
            raise ValueError(f"fsspec must keep {scheme}://; put plugbay:// before it instead")
        if not replace and (owner := _owner(scheme)):
            raise ValueError(
                f"{owner} serves {scheme}:// for fsspec; pass replace=True to take its place, "
                f"or write plugbay://{scheme}://"
            )
    taken = list(schemes) or sorted(it for it in served if replace or not _owner(it))
    for scheme in taken:
        fsspec.register_implementation(scheme, class_for(scheme), clobber=True)
    return taken


def _owner(scheme: str) -> str | None:
    """The other package that is installed and that fsspec would use for a scheme."""
    if scheme in fsspec.registry:
        module = fsspec.registry[scheme].__module__
    elif scheme in known_implementations:
        module = known_implementations[scheme]["class"].partition(":")[0]
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            return None
    else:
        return None
    package = str(module.partition(".")[0])
    return None if package == "plugbay" else package
