import { findModel } from "../app/backend.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type Kind, type ModelInfo } from "../bindings";
import { Conversation } from "./conversation.svelte";
import { Draft } from "./draft.svelte";
import { pickModel } from "./pick";

/** Joins the picked model, the draft and the conversation. It outlives the Chat screen. */
class Chat {
  readonly conversation = new Conversation();
  readonly draft = new Draft();
  modelId = $state<string | null>(null);
  waitingForImages = $state(false);
  #knownModels: ModelInfo[] = [];

  get model(): ModelInfo | undefined {
    return findModel(this.modelId);
  }

  get canSend(): boolean {
    return !!this.model && !this.draft.empty && !this.conversation.busy && !this.waitingForImages;
  }

  follow(models: ModelInfo[]): void {
    const answering = this.conversation.busy && this.model;
    if (!answering) this.modelId = pickModel(this.modelId, this.#knownModels, models);
    this.#knownModels = models;
  }

  async send(): Promise<void> {
    if (!this.canSend) return;
    this.waitingForImages = true;
    const complete = await this.draft.settle();
    this.waitingForImages = false;
    if (!complete || !this.canSend || !this.model) return;
    const { text, images } = this.draft.take();
    await this.conversation.send(this.model, text, images);
  }

  async retryAs({ id }: ModelInfo, kind: Kind): Promise<void> {
    await shell.attempt(async () => {
      await commands.treatAs(id, kind);
      // The overview may not show the new kind yet.
      await this.conversation.retry({ id, kind });
    });
  }

  async stop(): Promise<void> {
    if (this.conversation.busy) await shell.attempt(() => this.conversation.stop());
  }

  async startOver(): Promise<void> {
    shell.openChat();
    await shell.attempt(() => this.conversation.clear());
  }
}

export const chat = new Chat();
