"""A directory on some scheme, as the Python package reaches it and as another client does."""

from dataclasses import dataclass
from pathlib import Path

from cloud_buckets import Bucket
from cloud_servers import AWS_KEY_ID, AWS_SECRET

# Each means something in a URL, a pattern or a shell.
ODD_NAMES = ["[foo]", "a b+c", "x%2Fy", "q?#1", "ä", " edge ", "{a,b}"]


@dataclass(frozen=True)
class Place:
    """An empty local folder or bucket. `place / "a/b"` is a URI."""

    root: Path | Bucket

    @property
    def scheme(self) -> str:
        return "file" if isinstance(self.root, Path) else self.root.scheme

    @property
    def uri(self) -> str:
        return str(self.root) if isinstance(self.root, Path) else self.root.uri

    @property
    def options(self) -> dict[str, str | bool]:
        """Those that lead its scheme to its server, with no help from the environment."""
        if isinstance(self.root, Path):
            return {}
        if self.scheme == "gs":
            return {"endpoint": self.root.server, "anonymous": True}
        keys = {"access_key_id": AWS_KEY_ID, "secret_access_key": AWS_SECRET}
        return {"endpoint": self.root.server, **keys}

    def __truediv__(self, name: str) -> str:
        return f"{self.uri}/{name}"

    def put(self, name: str, data: bytes) -> None:
        if isinstance(self.root, Path):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)
        else:
            self.root.put(name, data)

    def contents(self) -> dict[str, bytes]:
        """Every file or object, by its name from here."""
        if not isinstance(self.root, Path):
            return self.root.contents()
        files = filter(Path.is_file, self.root.rglob("*"))
        return {str(file.relative_to(self.root)): file.read_bytes() for file in files}
