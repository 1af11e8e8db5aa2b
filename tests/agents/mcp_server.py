"""An MCP server on the official package, of either major version."""

try:
    from mcp.server.fastmcp import FastMCP as Server
except ImportError:
    from mcp.server.mcpserver import MCPServer as Server

server = Server("notes", log_level="CRITICAL")


@server.tool()
def read_note(name: str) -> str:
    """Read a note."""
    if name == "missing":
        raise ValueError("no such note")
    return f"The note {name}."


server.run()
