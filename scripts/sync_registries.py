#!/usr/bin/env python3
"""Sync and clean every registry under a folder, and optionally mirror each. Made for cron:

    17 3 * * *  /path/to/venv/bin/python /path/to/sync_registries.py /scratch/me --mirror s3://bucket/mirror

A broken registry is reported on stderr and does not stop the others. Exit 0 if all went well, 1 if not,
and 2 for a wrong call.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from registry import Registry


def registries(root: Path, skipped: str, problems: list[str]) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root, onerror=lambda error: problems.append(str(error))):
        if os.path.realpath(folder) == skipped:
            subfolders.clear()
        elif "registry.json" in names or os.path.exists(os.path.join(folder, "log", "00000001.json")):
            subfolders.clear()  # a registry can hold many files, and no other registry
            yield Path(folder)
        subfolders.sort()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the folder to search")
    parser.add_argument("--mirror", metavar="URL", help="copy each registry to its relative path under this")
    parser.add_argument("--older-than", default="1d", help="the grace period of clean (default: 1d)")
    arguments = parser.parse_args()
    if not arguments.root.is_dir():
        parser.error(f"{arguments.root} is no folder")
    problems: list[str] = []
    for folder in registries(arguments.root, os.path.realpath(arguments.mirror) if arguments.mirror else "", problems):
        try:
            reg = Registry(folder)
            done = [reg.sync(), reg.clean(arguments.older_than)]
            if arguments.mirror:
                relative = folder.relative_to(arguments.root).parts or [folder.resolve().name]
                done.append(reg.copy_to("/".join([arguments.mirror.rstrip("/"), *relative])))
            print(f"{folder}: {' '.join(map(str, done))}", flush=True)
        except Exception as error:
            problems.append(f"{folder}: {error}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
