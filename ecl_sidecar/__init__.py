"""An MCP gateway that implements ECL MCP Gateway Profile 1."""
