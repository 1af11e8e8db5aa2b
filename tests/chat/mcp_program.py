"""An MCP server on the official package. It lists one tool a page. Arguments: NAME [SOCKET]."""

import os
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

TOOLS = ["pid", "count", "picture", "fail", "die", "hang", "files.read"]


async def list_tools(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    tool = types.Tool(name=TOOLS[page], input_schema={"type": "object"})
    return types.ListToolsResult(
        tools=[tool], next_cursor=str(page + 1) if page + 1 < len(TOOLS) else None
    )


async def call_tool(context, params):
    name, content = params.name, types.TextContent(type="text", text=str(os.getpid()))
    if name in ("count", "hang"):
        await context.session.report_progress(1, 2)
    if name == "picture":
        content = types.ImageContent(type="image", data="iVBORw0KGgo=", mime_type="image/png")
    if name == "die":
        print("out of memory with", os.environ.get("API_KEY"), file=sys.stderr, flush=True)
        os._exit(3)
    if name == "hang":
        try:
            await anyio.sleep_forever()
        finally:
            Path(params.arguments["mark"]).touch()
    return types.CallToolResult(content=[content], is_error=name == "fail")


async def serve():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


server = Server(sys.argv[1], on_list_tools=list_tools, on_call_tool=call_tool)
if len(sys.argv) > 2:
    import uvicorn

    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[2]), log_level="critical")
else:
    anyio.run(serve)
