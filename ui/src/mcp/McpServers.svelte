<!-- The MCP servers, in Settings. -->
