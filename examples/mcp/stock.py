"""An MCP server with two tools. It needs `pip install mcp`."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("stock", log_level="ERROR")
shelves = {"tent": 4}


@server.tool()
def count_stock(product: str) -> int:
    """Say how many of a product are in stock."""
    return shelves.get(product, 0)


@server.tool()
def order_stock(product: str, count: int) -> str:
    """Order more of a product."""
    return f"Ordered {count} of {product}."


server.run()
