"""A double of a web server for a folder, with a switch for each thing that plain servers lack."""

import os
import re
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote_to_bytes

from fault_proxy import Reply, Request


@dataclass(frozen=True)
class Site:
    folder: Path
    ranges: bool = True
    validators: bool = True
    framing: str = "length"

    def __call__(self, request: Request) -> Reply:
        if request.method != "GET":
            return Reply(405)
        path = f"{self.folder}{os.fsdecode(unquote_to_bytes(request.path))}"
        if os.path.isdir(path):
            if path.endswith("/"):
                return Reply(200, b"<html>Index</html>", {"content-type": "text/html"})
            return Reply(301, headers={"location": f"{request.path}/"})
        if not os.path.isfile(path):
            return Reply(404, b"<html>Not found</html>")
        status, headers = os.stat(path), {}
        if self.validators:
            headers["etag"] = f'"{status.st_ino}-{status.st_mtime_ns}"'
            headers["last-modified"] = formatdate(status.st_mtime, usegmt=True)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
        if not (wanted and self.ranges):
            return Reply(200, Path(path).read_bytes(), headers, framing=self.framing)
        size = status.st_size
        first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
        if first >= size:
            return Reply(416, b"<html>No such range</html>", {"content-range": f"bytes */{size}"})
        headers["content-range"] = f"bytes {first}-{last}/{size}"
        with open(path, "rb") as file:
            file.seek(first)
            return Reply(206, file.read(last + 1 - first), headers, framing=self.framing)
