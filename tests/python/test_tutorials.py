"""A tutorial's code is the examples' code.

A fenced block that follows a line `<!-- from PATH -->` must be whole lines of that file, from the
repository's root. The block may be less indented than the file is.
"""

import re
import textwrap

from command import ROOT

MARK = re.compile(r"^<!-- from (.+?) -->$(?:\n+```.*\n((?s:.+?))^```$)?", re.MULTILINE)


def quotes(block, source):
    wanted, lines = textwrap.dedent(block), source.splitlines(keepends=True)
    count = len(block.splitlines())
    return any(textwrap.dedent("".join(lines[i : i + count])) == wanted for i in range(len(lines)))


def stale(page, root):
    """Each mark of a page whose block is missing, or is not in its file."""
    return [
        f"from {path}:\n{block or '(no code block follows)'}"
        for path, block in MARK.findall(page)
        if not (block and quotes(block, (root / path).read_text()))
    ]


def test_every_quoted_block_is_in_its_file():
    for page in sorted(ROOT.glob("docs/tutorial-*.md")):
        text = page.read_text()
        assert MARK.search(text), f"{page.name} quotes no example"
        wrong = stale(text, ROOT)
        assert not wrong, f"{page.name} is out of date, " + "\n".join(wrong)


def test_a_block_that_differs_from_its_file_is_noticed(tmp_path):
    (tmp_path / "a.c").write_text("int f() {\n    int x = 1;\n\n    return x;\n}\n")

    def page(block):
        return f"Text.\n\n<!-- from a.c -->\n```c\n{block}```\n\nMore.\n\n```\nother\n```\n"

    assert not stale(page("int x = 1;\n\nreturn x;\n"), tmp_path)
    assert not stale(page("int f() {\n    int x = 1;\n"), tmp_path)
    assert stale(page("int x = 2;\n"), tmp_path)
    assert stale(page("x = 1;\n"), tmp_path)
    assert stale("<!-- from a.c -->\nText.\n", tmp_path)
