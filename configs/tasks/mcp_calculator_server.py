"""An example for mcp_tools.py: calculator.py as an MCP server. It uses stdio, or HTTP if it is given a port."""

import sys

import calculator
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("calculator", log_level="ERROR")


@server.tool()
def calculate(expression: str) -> str:
    """Calculate an arithmetic expression, such as 2 * (3 + 4)."""
    try:
        return calculator.calculate(expression)
    except ValueError as error:
        raise ToolError(str(error)) from None  # the server hides the text of other errors


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
