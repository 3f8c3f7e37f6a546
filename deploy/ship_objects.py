#!/usr/bin/env python3
"""Copies a recorder's objects to an rclone remote, each under its manifest's object_key.

A manifest is copied after its object, so one that is there has its object whole. Nothing is
deleted: the loader still needs the objects, and the recorder's budget evicts them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath


def link(manifest: Path, objects: Path, manifests: Path) -> None:
    key = PurePosixPath(json.loads(manifest.read_bytes())["object_key"])
    if key.is_absolute() or ".." in key.parts or not key.name:
        raise ValueError(f"object_key {str(key)!r} leaves the destination")
    source = manifest.with_name(key.name).resolve(strict=True)
    for tree, file in (objects, source), (manifests, manifest):
        (tree / key.parent).mkdir(parents=True, exist_ok=True)
        (tree / key.parent / file.name).symlink_to(file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("completed_dir", type=Path, help="the recorder's archive.completed_dir")
    parser.add_argument("destination", help="remote:bucket/path, or a directory")
    args = parser.parse_args()
    try:
        feeds = [it for it in args.completed_dir.resolve().iterdir() if it.is_dir()]
        names = sorted(it for feed in feeds for it in feed.iterdir())
    except OSError as error:
        sys.exit(f"cannot list the objects: {error}")

    status = 0
    with tempfile.TemporaryDirectory() as objects, tempfile.TemporaryDirectory() as manifests:
        for manifest in (it for it in names if it.name.endswith(".manifest.json")):
            try:
                link(manifest, Path(objects), Path(manifests))
            except FileNotFoundError:
                pass  # It is being published, or evicted.
            except (OSError, ValueError, KeyError, TypeError) as error:
                print(f"{manifest} is left out: {error!r}", file=sys.stderr)
                status = 1
        for tree in objects, manifests:
            # Objects never change, so only one that was cut short is copied again.
            command = ["rclone", "copy", "--copy-links", "--size-only", "--", tree]
            try:
                subprocess.run([*command, args.destination], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"rclone failed: {error}")
    return status


if __name__ == "__main__":
    sys.exit(main())
