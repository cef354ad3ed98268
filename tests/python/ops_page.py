"""Writes the tables of docs/ops.md, from what the built plugins register and the host defines."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx.defs

import node_cases
from command import ROOT, Plugbay, built

PAGE = ROOT / "docs/ops.md"
MARKER = "<!-- Generated from here on: $(tests/venv)/bin/python tests/python/ops_page.py -->\n"

FAMILIES = {
    "floats": {"float16", "bfloat16", "float32", "float64"},
    "integers": {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def shortened(dtypes: set[str]) -> str:
    families = [name for name, members in FAMILIES.items() if members <= dtypes]
    rest = dtypes.difference(*(FAMILIES[name] for name in families))
    words = families + sorted(rest, key=lambda name: (name.rstrip("0123456789"), len(name), name))
    return "all" if words == [*FAMILIES, "bool"] else ", ".join(words)


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in [head, *rows]]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def generated(plugbay: Plugbay) -> str:
    dtypes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for plugin in plugbay.json("plugins"):
        for kernel in plugin["kernels"] if plugin["status"] == "loaded" else []:
            op = f"{kernel['domain']}.{kernel['op']}".lstrip(".")
            dtypes[kernel["device_kind"]][op] |= set(kernel["dtypes"])
    # Its compiler runs nearly everything, so its few kernels would mislead.
    devices = sorted(dtypes.keys() - {"openvino"})

    # A test in the runtime holds that page to the host's definitions.
    forms, formless = (ROOT / "docs/forms.md").read_text().split("## Ops that have no form")
    ops = re.findall(r"([\w.]+)-\d+(\\\*)?(?=, | \|)", forms.split("## Forms")[1])
    alike = defaultdict(list)
    for op, star in sorted(ops):
        alike[tuple(shortened(dtypes[device][op]) for device in devices)].append(op + star)
    rows = [[", ".join(names), *cells] for cells, names in alike.items()]

    had = {op for op, _ in ops} | set(re.findall(r"[\w.]+", formless))
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    reasons = defaultdict(list)
    for entry in node_cases.entries():
        if entry.kind in ("op", "dtype"):
            reasons[entry.reason].append(entry.subject)
            had.add(entry.subject)
    reasons["Not written yet"] += sorted(standard - had)
    refused = [[", ".join(names), reason] for reason, names in reasons.items() if names]
    return (
        f"\n## Ops that have kernels\n\n{table(['Ops', *devices], rows)}"
        f"\n## Ops that need no kernel of their own{formless}"
        f"\n## Ops and dtypes that are refused\n\n{table(['Refused', 'Why'], refused)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tables = generated(Plugbay(built("plugbay"), Path(folder)))
    PAGE.write_text(PAGE.read_text().split(MARKER)[0] + MARKER + tables)
