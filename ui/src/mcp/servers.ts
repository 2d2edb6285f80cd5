import { Mirror } from "../app/backend.svelte";
import { commands, events, type McpServer } from "../bindings";

export const servers = new Mirror<McpServer[]>(
  () => commands.mcpServers(),
  (callback) => events.mcpChanged.listen(callback),
);
