"""An MCP server on the official SDK: `mcp_server.py [PORT]`. It writes its process id to `pids`."""

import asyncio
import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import CallToolResult, TextContent

server = MCPServer("fixture", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool(name="files.read")
def read() -> list[str]:
    return ["one", "two"]


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


@server.tool()
def broken_picture() -> Image:
    return Image(data=b"<svg/>", format="png")


@server.tool()
def forecast() -> CallToolResult:
    summary = TextContent(type="text", text="Mild.")
    return CallToolResult(content=[summary], structured_content={"celsius": 17})


@server.tool()
def fail() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="No stock.")], is_error=True)


@server.tool()
def environment() -> str:
    return " ".join(os.environ)


@server.tool()
def key(context: Context) -> str:
    return context.request_context.meta["depute/call_id"]


@server.tool()
async def hang() -> str:
    try:
        await asyncio.sleep(60)
    finally:
        open("cancelled", "w").close()


@server.tool()
def die() -> str:
    print("out of memory", os.environ.get("SHOP_SECRET"), file=sys.stderr, flush=True)
    os._exit(7)


with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
