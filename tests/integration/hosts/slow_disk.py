"""`slow_disk.py FOLDER MOUNT NOTES` shows a folder through FUSE.

Each operation waits until the server at the URL in NOTES/url has answered a completion. One that
stops the server's traffic is noted in NOTES/stalls. While NOTES/hang exists, no read returns.
"""

import json
import os
import sys
import time
import urllib.request
from pathlib import Path

from fuse import FUSE, Operations

FOLDER, MOUNT, NOTES = map(Path, sys.argv[1:])
STALL_SECONDS = 8


def fields(result, *names):
    return {name: getattr(result, name) for name in names}


class SlowDisk(Operations):
    def __call__(self, operation, path, *arguments):
        while operation == "read" and (NOTES / "hang").exists():
            (NOTES / "hanging").touch()
            time.sleep(0.1)
        if (NOTES / "url").exists():
            url = f"{(NOTES / 'url').read_text()}/v1/completions"
            body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
            try:
                urllib.request.urlopen(url, body, STALL_SECONDS).close()
                notes = "served"
            except OSError:
                notes = "stalls"
            with (NOTES / notes).open("a") as file:
                print(operation, path, file=file)
        return super().__call__(operation, FOLDER / path[1:], *arguments)

    def getattr(self, path, _=None):
        return fields(path.stat(), "st_mode", "st_nlink", "st_size", "st_mtime", "st_ctime")

    def statfs(self, path):
        return fields(os.statvfs(path), "f_bsize", "f_blocks", "f_namemax")

    def readdir(self, path, _):
        return [".", "..", *os.listdir(path)]

    def read(self, path, size, offset, _):
        return path.read_bytes()[offset : offset + size]


FUSE(SlowDisk(), str(MOUNT), ro=True)  # This process ends once the mount is there.
