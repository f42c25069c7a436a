"""The gateway's MCP client: sessions with servers, over stdio and HTTP."""
