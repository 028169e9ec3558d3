"""A loader in a process of its own, for tests to kill. It prints a line at each point where they may."""

import json
import sys
from pathlib import Path

from embermesh.loader.node import NodeLoader
from tests.loader.models import CHUNK, SECRET, planner


def stall_in_mid_write(stage, done, total):
    if done > total / 2:
        print("writing", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    root, address, options, *sources = sys.argv[1:]
    loader = NodeLoader(Path(root), address=address, secret=SECRET, chunk_bytes=CHUNK, **json.loads(options))
    for source in sources:
        loader.prepare(source, "test", planner, progress=stall_in_mid_write)
    print("serving", flush=True)
    sys.stdin.read()
