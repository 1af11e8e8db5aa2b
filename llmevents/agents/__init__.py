"""Brings frameworks, MCP servers and coding agents onto the bus."""

from llmevents.agents.acp.agent import AcpAgent
from llmevents.agents.framework_agent import FrameworkAgent
from llmevents.agents.frameworks import observe
from llmevents.agents.mcp import McpServer
from llmevents.agents.program import AgentError
from llmevents.agents.tools import Approve, DeniedError, Job, ToolRunner

__all__ = [
    "AcpAgent",
    "AgentError",
    "Approve",
    "DeniedError",
    "FrameworkAgent",
    "Job",
    "McpServer",
    "ToolRunner",
    "observe",
]
