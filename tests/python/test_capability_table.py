"""The table of capabilities in the docs says what the first-party plugins declare."""

from command import ROOT


def test_the_table_matches_the_plugins(plugbay):
    section = (ROOT / "docs/filesystems.md").read_text().split("## Capabilities")[1].split("##")[0]
    lines = [line.strip("|") for line in section.splitlines() if line.startswith("|")]
    head, _, *rows = [[cell.strip(" `") for cell in line.split("|")] for line in lines]
    documented = {
        scheme.strip(" `"): {row[0] for row in rows if row[column] == "yes"}
        for column, schemes in enumerate(head[2:], start=2)
        for scheme in schemes.split(",")
    }

    declared = {
        scheme["name"]: set(scheme["capabilities"])
        for plugin in plugbay.json("plugins")
        for scheme in plugin["schemes"]
    }

    assert documented == declared
