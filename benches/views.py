"""Times every ClickHouse view on the embedded engine, at two sizes, and prints a Markdown table.

Usage: views.py DZ_RECORDER [--rows SMALL LARGE] [--views REGEX] [--memory GIB] [--dir DIR]

Each view is read whole, in a process of its own, so that the CPU time and memory are its alone.
"""

import argparse
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from chdb.session import Session

# Two sites see the same traffic: an event each millisecond, over 16 channels and 200 instruments.
COMMON = """
    number % 2 AS side, intDiv(number, 2) AS nth, ['ams', 'fra'][side + 1] AS who,
    (ns -> fromUnixTimestamp64Nano(toInt64({start_ns} + ns))) AS stamp,
    (it -> it * 16000000) AS sent, 300000 * (side + 1) + cityHash64(number) % 50000 AS delay,
    intDiv(nth, 16) AS turn,
    (it -> 20 * it + if(side = 1 AND it % 2 = 1, 15, 5)) AS missed,
    cityHash64(if(nth % 7 < 2, cityHash64(nth) % 50, nth)) AS book
"""
INSTANCE = {
    "site": "who",
    "recorder": "'r1'",
    "source_addr": "toIPv4('192.0.2.10')",
    "group_addr": "toIPv4('233.252.0.10')",
    "channel_id": "nth % 16",
    "dst_port": "40000",
    "feed": "'tob'",
}
TOP = {"symbol": "concat('S', toString(nth % 200))", "book_key": "book", "bid_px_raw": "book % 9"}
JUDGED = INSTANCE | {"run_ts": "stamp(0)", "window_start": "stamp(sent(object))"}

# For each table: how many of the rows asked for give it one, and its columns.
TABLES: dict[str, tuple[int, dict[str, str]]] = {
    "datagram": (
        1,
        INSTANCE
        | {
            "sequence_number": "turn",
            "send_ts": "stamp(sent(turn))",
            "recv_ts": "stamp(sent(turn) + delay)",
        },
    ),
    "sequence_gap": (
        20,
        INSTANCE
        | {
            "missing_from": "missed(turn)",
            "missing_to": "missed(turn)",
            "missing_count": "1",
            "clean": "1",
            "before_send_ts": "stamp(sent(missed(turn) - 1))",
            "after_send_ts": "stamp(sent(missed(turn) + 1))",
            "before_ts": "stamp(sent(missed(turn) - 1) + delay)",
            "after_ts": "stamp(sent(missed(turn) + 1) + delay)",
        },
    ),
    "sequence_run": (
        20,
        INSTANCE
        | {
            "first_seq": "missed(turn) + 1",
            "last_seq": "missed(turn + 1) - 1",
            "first_send_ts": "stamp(sent(first_seq))",
            "last_send_ts": "stamp(sent(last_seq))",
            "first_ts": "stamp(sent(first_seq) + delay)",
            "last_ts": "stamp(sent(last_seq) + delay)",
        },
    ),
    "listening": (
        10000,
        {
            "site": "who",
            "recorder": "'r1'",
            "feed": "'tob'",
            "state": "['listening', 'watched'][nth % 2 + 1]",
            "from_ts": "stamp(0)",
            "to_ts": "stamp(sent(320 * nth))",
            "ports": "[('mktdata', toIPv4('233.252.0.10'), 40000)]",
        },
    ),
    "era": (
        100,
        INSTANCE | {"anchor_ts": "stamp(sent(100 * turn))", "continuation": "turn % 9 > 0"},
    ),
    "segment_coverage": (
        100,
        INSTANCE | {"segment_seq": "turn", "start_ts": "stamp(sent(100 * turn))"},
    ),
    "book_top": (
        1,
        INSTANCE
        | TOP
        | {
            "channel_id": "nth % 8",
            "observation": "who",
            "instrument_id": "nth % 200",
            "state_key": "book",
            "sequence_number": "nth",
            "send_ts": "stamp(nth * 1000000)",
            "recv_ts": "stamp(nth * 1000000 + delay)",
        },
    ),
    "venue_book_top": (
        1,
        TOP
        | {
            "feed": "'tob'",
            "observation": "concat('venue/', who)",
            "recv_ts": "stamp(nth * 1000000 + delay - 200000)",
            "object_key": "toString(intDiv(nth, 50000))",
            "message_index": "nth % 50000",
            "run_ts": "stamp(0)",
        },
    ),
    "venue_object": (
        50000,
        {
            "observation": "concat('venue/', who)",
            "object_key": "toString(nth)",
            "run_ts": "stamp(0)",
        },
    ),
    "conformance_finding": (
        1,
        JUDGED
        | {
            "object_key": "toString(intDiv(turn, 100) AS object)",
            "rule_id": "toString(turn % 100)",
        },
    ),
    "conformance_judged": (100, JUDGED | {"object_key": "toString(turn AS object)"}),
}


@dataclass
class Cost:
    cpu_seconds: float
    peak_mib: int


def fill(directory: str, schema: str, rows: int) -> None:
    session = Session(directory)
    for statement in schema.split(";\n")[:-1]:
        session.query(statement)
    session.query("SYSTEM STOP MERGES")
    # Recent enough to be inside every TTL.
    common = COMMON.format(start_ns=(int(time.time()) // 86400 - 1) * 86400 * 10**9)
    for table, (every, columns) in TABLES.items():
        values = ", ".join(f"{value} AS {name}" for name, value in columns.items())
        session.query(
            f"INSERT INTO recorder.{table} ({', '.join(columns)}) "
            f"WITH {common} SELECT {values} FROM numbers({max(rows // every, 2)})"
        )
    session.close()


def read(directory: str, view: str, memory: int) -> Cost | None:
    """None if it needs more than `memory`. Sorts and groupings spill to disk at an eighth of it."""
    session = Session(directory)
    session.query("SYSTEM STOP MERGES")
    before = time.process_time()
    try:
        session.query(
            f"SELECT * FROM recorder.{view} SETTINGS max_memory_usage = {memory}, "
            f"max_bytes_before_external_sort = {memory // 8}, "
            f"max_bytes_before_external_group_by = {memory // 8}, "
            "max_bytes_ratio_before_external_sort = 0, max_bytes_ratio_before_external_group_by = 0",
            "Null",
        )
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Cost(time.process_time() - before, peak_kib >> 10)
    except RuntimeError as error:
        if "MEMORY_LIMIT_EXCEEDED" not in str(error):
            raise
        return None
    finally:
        session.close()


def apart(job: Callable[[], Cost | None]) -> Cost | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job).result()


def main() -> int:
    parser = argparse.ArgumentParser(description="Times every ClickHouse view at two sizes.")
    parser.add_argument("recorder", help="the dz-recorder binary, which prints the schema")
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--views", default="", help="only those whose names match")
    parser.add_argument("--memory", type=int, default=8, help="GiB that one query may use")
    parser.add_argument("--dir", help="where the tables go, for the run")
    args = parser.parse_args()
    schema = subprocess.check_output([args.recorder, "schema", "print"], text=True)
    views = [
        it for it in re.findall(r"VIEW `recorder`\.(\w+)", schema) if re.search(args.views, it)
    ]
    small, large = args.rows
    failed = False
    with tempfile.TemporaryDirectory(dir=args.dir) as root:
        for rows in args.rows:
            apart(partial(fill, f"{root}/{rows}", schema, rows))
        print(f"| View | CPU s, {small:,} rows | {large:,} rows | Ratio | Peak MiB |")
        print("|---|--:|--:|--:|--:|")
        for view in views:
            low, high = (
                apart(partial(read, f"{root}/{rows}", view, args.memory << 30))
                for rows in args.rows
            )
            if low and high:
                cells = (
                    f"{low.cpu_seconds:.2f} | {high.cpu_seconds:.2f} | "
                    f"{high.cpu_seconds / low.cpu_seconds:.1f} | {low.peak_mib}, {high.peak_mib}"
                )
            else:
                failed, cells = True, "| | | out of memory"
            print(f"| `{view}` | {cells} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
