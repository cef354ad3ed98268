"""Reads the calls that the queue double has had."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Journal:
    """The file that the double's option `journal` names."""

    path: Path

    def entries(self, start: str) -> list[str]:
        """The rest of each line that starts with these words, on any device."""
        lines = (line.partition(" ")[2] + " " for line in self.path.read_text().splitlines())
        return [line.removeprefix(start).strip() for line in lines if line.startswith(f"{start} ")]

    def count(self, start: str) -> int:
        return len(self.entries(start))

    def bytes(self, start: str) -> int:
        """The sum of the sizes in those lines."""
        return sum(map(int, self.entries(start)))
