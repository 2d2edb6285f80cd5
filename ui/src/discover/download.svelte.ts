import { overview } from "../app/backend.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type Download } from "../bindings";
import { chat } from "../chat/chat.svelte";
import { toFailure } from "../failure";
import { canChat, isUsable } from "../models/status";

class Downloader {
  /** The last download, if it did not finish. With no problem, it was cancelled. */
  halted = $state.raw<{ repo: string; problem: string | null } | null>(null);
  #requestedRepo = $state<string | null>(null);

  /** Also covers the wait between the click and the back end's first report. */
  get current(): Download | null {
    const repo = this.#requestedRepo;
    return overview.value?.download ?? (repo ? { repo, done_bytes: 0, total_bytes: 0 } : null);
  }

  /** Someone's first model is switched on for them. */
  async start(repo: string): Promise<void> {
    const isFirst = !overview.value?.models.filter(canChat).some(isUsable);
    const id = await this.#transfer(repo);
    if (id === null) return;
    shell.inspectedModel = id;
    if (!isFirst || !overview.value?.models.some((model) => model.id === id && canChat(model)))
      return;
    chat.picked = id;
    await shell.attempt(() => commands.setModelOn(id, true));
  }

  async #transfer(repo: string): Promise<string | null> {
    this.halted = null;
    this.#requestedRepo = repo;
    try {
      const id = await commands.download(repo);
      await overview.refresh();
      return id;
    } catch (thrown) {
      const { code, message } = toFailure(thrown);
      this.halted = { repo, problem: code === "cancelled" ? null : message };
      return null;
    } finally {
      this.#requestedRepo = null;
    }
  }
}

export const downloader = new Downloader();
