"""Serves ClickHouse's embedded engine over HTTP on loopback, for tests and benchmarks.

Usage: clickhouse_front.py DATA_DIR [PORT]. Prints its port, and ends when stdin closes.
"""

import contextlib
import os
import re
import struct
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import lz4.block
from chdb.session import Session

NOT_SETTINGS = {"query", "database", "decompress", "compress", "default_format"}
# A 16-byte checksum and the method, then the sizes with and without compression.
FRAME = struct.Struct("<17xII")


def decompress(body: bytes) -> bytes:
    blocks, at = [], 0
    while at < len(body):
        packed, plain = FRAME.unpack_from(body, at)
        end = at + 16 + packed
        blocks.append(lz4.block.decompress(body[at + FRAME.size : end], uncompressed_size=plain))
        at = end
    return b"".join(blocks)


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    session: Session
    turn = threading.Lock()

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def execute(self, params: dict[str, str], body: bytes) -> bytes:
        insert = re.fullmatch(r"(INSERT INTO .*) FORMAT (\w+)", params.get("query", ""))
        if not insert:
            sql = params.get("query") or body.decode()
            result = self.session.query(sql, params.get("default_format", "TabSeparated"))
            return bytes(result.bytes()) if result else b""
        settings = [(key, value) for key, value in params.items() if key not in NOT_SETTINGS]
        listed = ", ".join(f"{key} = '{value}'" for key, value in settings)
        with tempfile.NamedTemporaryFile() as rows:
            rows.write(decompress(body) if "decompress" in params else body)
            rows.flush()
            source = f"FROM INFILE '{rows.name}' {'SETTINGS' if listed else ''} {listed}"
            self.session.query(f"{insert[1]} {source} FORMAT {insert[2]}")
        return b""

    def do_POST(self) -> None:
        params, body = dict(parse_qsl(urlsplit(self.path).query)), self.read_body()
        try:
            with self.turn:
                status, answer = 200, self.execute(params, body)
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def handle(self) -> None:
        # Tests kill their clients.
        with contextlib.suppress(ConnectionError, ValueError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    Front.session = Session(sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 0), Front)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
