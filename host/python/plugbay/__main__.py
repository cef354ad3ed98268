"""The package's `plugbay` command: finds the plugins of installed packages, then becomes the
executable that lies beside this file."""

import contextlib
import os
import signal
import sys

from plugbay import _packages

# The executable reads PREFIX0, PREFIX1 and so on, and for a broken one its reason in PREFIX0_FAULT.
_PREFIX = "_PLUGBAY_PACKAGED_"


def main() -> None:
    # Python changes these as it starts, and an ignored signal would stay ignored.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # Whatever a package prints must not mix with the command's results.
    with contextlib.redirect_stdout(sys.stderr):
        found = _packages.find()
    variables = {name: text for name, text in os.environ.items() if not name.startswith(_PREFIX)}
    for index, (path, fault) in enumerate(found):
        variables[f"{_PREFIX}{index}"] = path
        if fault is not None:
            variables[f"{_PREFIX}{index}_FAULT"] = fault

    executable = os.path.join(os.path.dirname(__file__), "plugbay")
    try:
        os.execve(executable, ["plugbay", *sys.argv[1:]], variables)
    except OSError as error:
        sys.exit(f"plugbay: cannot run {executable}: {error.strerror}; reinstall the package")


if __name__ == "__main__":
    # `python -m` puts the working directory first, and that is never searched for plugins.
    if not sys.flags.safe_path:
        del sys.path[0]
    main()
