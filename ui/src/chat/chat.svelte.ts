import { findModel } from "../app/backend.svelte";
import { Query } from "../app/query.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type ChatEntry, type Kind, type ModelInfo } from "../bindings";
import { Conversation, type Responder } from "./conversation.svelte";
import { Draft } from "./draft.svelte";
import { pickModel } from "./pick";

/** Joins the picked model, the draft and the conversations. It outlives the Chat screen. */
class Chat {
  readonly draft = new Draft();
  readonly list = new Query<ChatEntry[]>();
  search = $state("");
  conversation = $state.raw(this.#blank());
  /** An id, or `id:profile`. */
  picked = $state<string | null>(null);
  waitingForImages = $state(false);
  /** The conversation that was left while its reply goes on. */
  #background = $state.raw<Conversation | null>(null);
  #knownModels: ModelInfo[] = [];

  get model(): ModelInfo | undefined {
    return findModel(this.picked);
  }

  get responder(): Responder | undefined {
    return this.model && this.picked ? { id: this.picked, kind: this.model.kind } : undefined;
  }

  /** The window writes one reply at a time. */
  get answering(): Conversation | undefined {
    return [this.conversation, this.#background].find((candidate) => candidate?.busy) ?? undefined;
  }

  get hasUnseenImages(): boolean {
    return this.draft.images.length > 0 && this.model?.kind === "llm";
  }

  get canSend(): boolean {
    const held = this.answering || this.waitingForImages || this.hasUnseenImages;
    return !!this.model && !this.draft.empty && !held;
  }

  follow(models: ModelInfo[]): void {
    const id = this.model?.id ?? null;
    const next = this.answering && id ? id : pickModel(id, this.#knownModels, models);
    if (next !== id) this.picked = next;
    this.#knownModels = models;
  }

  async refreshList(): Promise<void> {
    await this.list.ask(() => commands.listChats(this.search));
    const entry = this.list.value?.find(({ id }) => id === this.conversation.id);
    if (entry) this.conversation.title = entry.title;
  }

  async send(): Promise<void> {
    if (!this.canSend) return;
    this.waitingForImages = true;
    const complete = await this.draft.settle();
    this.waitingForImages = false;
    if (!complete || !this.canSend || !this.responder) return;
    const { text, images } = this.draft.take();
    await this.conversation.send(this.responder, text, images);
  }

  /** Does nothing while a reply is being written, or with no model. */
  async answer(
    how: (conversation: Conversation, responder: Responder) => Promise<void>,
  ): Promise<void> {
    if (this.responder && !this.answering) await how(this.conversation, this.responder);
  }

  async retryAs({ id }: ModelInfo, kind: Kind): Promise<void> {
    await shell.attempt(async () => {
      await commands.treatAs(id, kind);
      // The overview may not show the new kind yet.
      await this.answer((conversation, responder) => conversation.retry({ ...responder, kind }));
    });
  }

  async stop(): Promise<void> {
    const answering = this.answering;
    if (answering) await shell.attempt(() => answering.stop());
  }

  startOver(): void {
    this.#show(this.#blank());
  }

  async open(id: number): Promise<void> {
    await shell.attempt(async () => {
      const live = this.answering?.id === id ? this.answering : undefined;
      this.#show(live ?? this.#blank().restore(await commands.openChat(id)));
      const used = this.conversation.exchanges.at(-1)?.reply.modelId ?? null;
      if (findModel(used)) this.picked = used;
    });
  }

  async rename(id: number, title: string): Promise<void> {
    await commands.renameChat(id, title);
    this.conversation.title = title;
    await this.refreshList();
  }

  async delete(id: number): Promise<void> {
    if (this.answering?.id === id) await this.stop();
    await commands.deleteChat(id);
    if (this.conversation.id === id) this.startOver();
    await this.refreshList();
  }

  #show(conversation: Conversation): void {
    this.#background = this.answering ?? null;
    this.conversation = conversation;
    shell.openChat();
  }

  #blank(): Conversation {
    return new Conversation(() => void this.refreshList());
  }
}

export const chat = new Chat();
