"""What reaches Python from outside a call's result: log lines, warnings and Ctrl-C."""

import _signal  # type: ignore[import-not-found]
import os
import sys
import threading
import warnings
from collections.abc import Iterable
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_WARNING = 30


class FallbackWarning(RuntimeWarning):
    """Work that was meant for a device ran on the CPU."""

    __module__ = "plugbay"


class PlacementWarning(RuntimeWarning):
    """An op's input was copied from another device, under the placement policy "warn"."""

    __module__ = "plugbay"


_CATEGORIES = {
    "plugbay::fallback": FallbackWarning,
    "plugbay::gradient": RuntimeWarning,
    "plugbay::placement": PlacementWarning,
    "plugbay::precision": RuntimeWarning,
}


def warn(message: str, category: type[Warning]) -> None:
    """Warns, and points at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def deliver(events: Iterable[tuple[str, int, str]]) -> None:
    """Passes on the runtime's events, each a target, a level and a message."""
    for target, level, message in events:
        if category := _CATEGORIES.get(target):
            warn(message, category)
        # A program that has not imported `logging` has not asked for the lower levels.
        elif level >= _WARNING or "logging" in sys.modules:
            import logging

            logging.getLogger("plugbay").log(level, "%s", message)


def ctrl_c_raises_here() -> bool:
    """Whether SIGINT would raise `KeyboardInterrupt` on this thread."""
    # `signal.getsignal` takes microseconds, in failing to make an enum of the handler.
    return (
        _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
        and threading.get_ident() == threading.main_thread().ident
    )
