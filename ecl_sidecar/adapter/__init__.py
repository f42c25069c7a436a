"""The adapter that presents a server of an older MCP revision as a current one."""
