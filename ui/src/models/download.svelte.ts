import { overview } from "../app/backend.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type Download } from "../bindings";
import { chat } from "../chat/chat.svelte";
import { toFailure } from "../failure";

class Downloader {
  failed = $state.raw<{ repo: string; message: string } | null>(null);
  #requestedRepo = $state<string | null>(null);

  /** Also covers the wait between the click and the back end's first report. */
  get current(): Download | null {
    const repo = this.#requestedRepo;
    return overview.value?.download ?? (repo ? { repo, done_bytes: 0, total_bytes: 0 } : null);
  }

  async start(repo: string): Promise<void> {
    const id = await this.#transfer(repo);
    if (id === null) return;
    shell.inspectedModel = id;
    if (repo !== overview.value?.starter.repo) return;
    chat.modelId = id;
    await shell.attempt(() => commands.setModelOn(id, true));
  }

  async #transfer(repo: string): Promise<string | null> {
    this.failed = null;
    this.#requestedRepo = repo;
    try {
      const id = await commands.download(repo);
      await overview.refresh();
      return id;
    } catch (thrown) {
      const { code, message } = toFailure(thrown);
      if (code !== "cancelled") this.failed = { repo, message };
      return null;
    } finally {
      this.#requestedRepo = null;
    }
  }
}

export const downloader = new Downloader();
