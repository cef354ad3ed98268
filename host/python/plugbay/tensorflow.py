"""Gives TensorFlow the schemes of Plugbay's filesystem plugins, such as `s3://`."""

import threading

from plugbay import _native
from plugbay._runtime import Runtime, default_runtime

__all__ = ["register"]

_registering = threading.Lock()


def register(runtime: Runtime | None = None) -> list[str]:
    """Imports TensorFlow, gives it each scheme that it lacks, and returns those.

    A later call adds the schemes of the plugins that were loaded since. In TensorFlow, a `-`, `_`
    or `+` in a scheme is written as `.`.

    Args:
        runtime: The plugins and options that serve the schemes from now on. By default, those of
            `plugbay.default_runtime()`.
    """
    import tensorflow as tf

    if runtime is None:
        runtime = default_runtime()
    elif not isinstance(runtime, Runtime):
        raise TypeError(f"`runtime` is a {type(runtime).__name__}; give a plugbay.Runtime, or None")
    with _registering:
        added = runtime._offer_to_tensorflow(tf.io.gfile.get_registered_schemes())
        tf.experimental.register_filesystem_plugin(_native.__file__)
    return added
