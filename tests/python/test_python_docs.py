"""What the Python package says of itself is true: its manual, its stubs and its docstrings."""

import inspect
import re

import plugbay as pb
from command import ROOT


def test_the_manuals_examples_print_what_it_shows(python, tmp_path):
    blocks = re.findall(r"```pycon\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "session.txt").write_text("\n".join(blocks))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = python.attempt("-m", "doctest", "session.txt")
    assert done.returncode == 0 and len(blocks) > 5, done.stdout


def test_the_stubs_match_the_extension_module(python, tmp_path):
    # PyO3 lists every name there, and each is checked by itself.
    (tmp_path / "allowed").write_text("plugbay._native.__all__")
    done = python.attempt("-m", "mypy.stubtest", "--allowlist", "allowed", "plugbay._native")
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_public_name_has_a_docstring():
    public = {name: getattr(pb, name) for name in pb.__all__ if name != "__version__"}
    for name, owner in list(public.items()):
        members = vars(owner).items() if inspect.isclass(owner) else ()
        public |= {f"{name}.{key}": value for key, value in members if not key.startswith("_")}
    assert len(public) > 100
    assert [name for name, value in public.items() if not value.__doc__] == []
