import { toFailure } from "../failure";

export type Screen =
  "chat" | "models" | "discover" | "memory" | "benchmarks" | "connect" | "settings";

/** What belongs to the window as a whole, and so outlives a change of screen. */
class Shell {
  screen = $state<Screen>("chat");
  /** The model whose details the Models screen shows. */
  inspectedModel = $state<string | null>(null);
  /** Why the last action failed, for actions that have no place of their own to say so. */
  problem = $state<string | null>(null);
  /** Counts up each time the composer should take the focus. */
  composerRequests = $state(0);

  openChat(): void {
    this.screen = "chat";
    this.composerRequests += 1;
  }

  async attempt(action: () => Promise<unknown>): Promise<void> {
    this.problem = null;
    try {
      await action();
    } catch (thrown) {
      const failure = toFailure(thrown);
      if (failure.code !== "cancelled") this.problem = failure.message;
    }
  }
}

export const shell = new Shell();
