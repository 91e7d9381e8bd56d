"""The shop's orders, as an MCP server. It needs `pip install mcp`."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("orders", log_level="ERROR")


@server.tool()
def find_order(order: int) -> str:
    """Say what an order held and what was paid for it."""
    return "One tent, paid with 9000 cents." if order == 17 else "There is no such order."


server.run()
