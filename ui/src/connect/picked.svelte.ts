import type { Agent } from "../bindings";

/** What the Connect screen shows, which it keeps while another screen is open. */
export const picked = $state<{ agent: Agent; model: string | null }>({
  agent: "claude",
  model: null,
});
