import { toFailure } from "../failure";

export type Screen =
  "chat" | "models" | "discover" | "memory" | "benchmarks" | "connect" | "settings";

/** What belongs to the window as a whole, and so outlives a change of screen. */
class Shell {
  screen = $state<Screen>("chat");
  /** The model whose details the Models screen shows. */
  inspectedModel = $state<string | null>(null);
  /** Counts up each time the composer should take the focus. */
  composerRequests = $state(0);

  #problem = $state.raw<{ text: string; isMended?: () => boolean } | null>(null);

  /** Why the last action failed, for actions that have no place of their own to say so. */
  get problem(): string | null {
    return this.#problem?.text ?? null;
  }

  set problem(text: string | null) {
    this.#problem = text === null ? null : { text };
  }

  /** For an effect, which then follows whatever the problem depends on. */
  dropMendedProblem(): void {
    if (this.#problem?.isMended?.()) this.#problem = null;
  }

  showModel(id: string): void {
    [this.inspectedModel, this.screen] = [id, "models"];
  }

  openChat(): void {
    this.screen = "chat";
    this.composerRequests += 1;
  }

  /** A failure is shown until the next attempt, the next save, or `isMended` holds. */
  async attempt(action: () => Promise<unknown>, isMended?: () => boolean): Promise<void> {
    this.problem = null;
    try {
      await action();
    } catch (thrown) {
      const failure = toFailure(thrown);
      if (failure.code !== "cancelled") this.#problem = { text: failure.message, isMended };
    }
  }
}

export const shell = new Shell();
