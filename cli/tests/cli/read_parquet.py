"""Checks that a table's Parquet files hold what its JSON Lines do, and prints their schema."""

import glob
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq

for path in glob.glob(f"{sys.argv[1]}/*.jsonl"):
    table = pq.read_table(path.removesuffix("jsonl") + "parquet")
    columns = [it.cast("int64") if pa.types.is_timestamp(it.type) else it for it in table.columns]
    found = pa.table(columns, table.column_names).to_pylist()
    for row in found:
        for name in row.keys() & {"roles_joined", "ports", "waypoints"}:
            row[name] = [list(it.values()) for it in row[name]]
    with open(path, encoding="utf-8") as lines:
        assert found == [json.loads(line) for line in lines], path
print(table.schema)
