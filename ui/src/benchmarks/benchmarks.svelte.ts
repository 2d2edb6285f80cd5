import { Channel } from "@tauri-apps/api/core";
import { shell } from "../app/shell.svelte";
import { commands, type Outcome, type Progress, type Benchmark } from "../bindings";
import { toFailure } from "../failure";

/** Benchmarks go on, and keep their results, while another screen is shown. */
class Benchmarks {
  /** An id, or `id:profile`. */
  picked = $state<string | null>(null);
  fields = $state({ "Prompt tokens": "", Batch: "", Seed: "", Questions: "" });
  running = $state.raw<Progress | null>(null);
  problem = $state<string | null>(null);
  /** Newest first. */
  outcomes = $state.raw<Outcome[]>([]);

  /** `describe` may have a file to read, or a field to refuse. */
  async run(model: string, describe: () => Benchmark | Promise<Benchmark>): Promise<void> {
    if (this.running) return;
    [this.running, this.problem] = [{ step: "Starting", done: 0, total: 0 }, null];
    const updates = new Channel<Progress>();
    updates.onmessage = (progress) => (this.running = progress);
    try {
      this.outcomes = [
        await commands.runBenchmark(model, await describe(), updates),
        ...this.outcomes,
      ];
    } catch (thrown) {
      const { code, message } = toFailure(thrown);
      this.problem = code === "cancelled" && message === "Cancelled." ? null : message;
    }
    updates.onmessage = () => {};
    this.running = null;
  }

  async examine(model: string): Promise<void> {
    [this.picked, shell.screen] = [model, "benchmarks"];
    await this.run(model, () => ({ kind: "doctor" }));
  }
}

export const benchmarks = new Benchmarks();
