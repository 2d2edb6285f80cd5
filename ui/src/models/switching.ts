import { findModel, overview } from "../app/backend.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type ModelInfo } from "../bindings";

/** A refusal is shown until the model loads, is repaired or is gone, by whatever means. */
export async function switchModel(id: string, on: boolean): Promise<void> {
  let hadFailed = false;
  async function act() {
    try {
      await commands.setModelOn(id, on);
    } catch (thrown) {
      await overview.refresh();
      hadFailed = findModel(id)?.state === "failed";
      throw thrown;
    }
  }
  await shell.attempt(act, () => {
    const state = findModel(id)?.state;
    return !state || state === (on ? "loaded" : "unloaded") || (hadFailed && state !== "failed");
  });
}

export async function readExpertsFromDisk({ id, settings }: ModelInfo): Promise<void> {
  await commands.saveModelSettings(id, { ...settings, stream_experts: true, use_peers: null });
}
