"""An MCP server made with the official SDK: over stdio, or over HTTP at /mcp with `--port N`.

Each call appends its tool's name to the file that CALL_LOG names.
"""

import argparse
import os
import struct
import sys
import zlib
from pathlib import Path

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="WARNING")


def record(tool):
    if path := os.environ.get("CALL_LOG"):
        with Path(path).open("a") as log:
            print(tool, file=log)


def png(side=64):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + bytes([230, 4 * y, 40]) * side for y in range(side))
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    record("add")
    return a + b


@server.tool()
def photo() -> Image:
    """Takes a photo."""
    record("photo")
    return Image(data=png(), format="png")


@server.tool()
def fail() -> str:
    """Reports an error."""
    record("fail")
    raise ToolError("The tool failed on purpose.")


@server.tool()
def crash() -> str:
    """Ends the server."""
    record("crash")
    print("Crashing on purpose.", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
async def hang() -> str:
    """Never answers."""
    record("hang")
    await anyio.sleep_forever()


@server.tool(structured_output=False)
def flood() -> str:
    """Answers with 20 MB."""
    record("flood")
    return "x" * (20 << 20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int)
    if port := parser.parse_args().port:
        server.run("streamable-http", host="127.0.0.1", port=port)
    else:
        server.run()
