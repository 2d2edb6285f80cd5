import { findModel } from "../app/backend.svelte";
import { Query } from "../app/query.svelte";
import { shell } from "../app/shell.svelte";
import {
  commands,
  type Action,
  type Change,
  type ChatOptions,
  type ListedChat,
  type ModelInfo,
} from "../bindings";
import { coalesced } from "./coalesce";
import { Draft } from "./draft.svelte";
import { pickModel } from "./pick";
import { PAGE, View } from "./view.svelte";

export type OpenChat = { view: View; draft: Draft };

/** Which chat is open, and the list of them all. It outlives the Chat screen. */
class Chats {
  readonly list = new Query<ListedChat[]>();
  search = $state("");
  /** Null only until the first one has been read. */
  open = $state.raw<OpenChat | null>(null);
  /** The model for a new chat, until the user picks one or starts to write. */
  suggested = $state<string | null>(null);
  /** A draft may still be reading images, or waiting to be sent, when its chat is left. */
  #drafts: Partial<Record<number, Draft>> = {};
  #knownModels: ModelInfo[] = [];
  #opened = 0;

  /** The open chat's model: an id, or `id:profile`. */
  get picked(): string | null {
    return this.open?.view.chat.options.model ?? this.suggested;
  }

  get model(): ModelInfo | undefined {
    return findModel(this.picked);
  }

  get hasUnseenImages(): boolean {
    return !!this.open?.draft.hasImages && this.model?.kind === "llm";
  }

  get canSend(): boolean {
    if (!this.open || !this.model || this.hasUnseenImages || this.open.draft.hasUnreadFiles)
      return false;
    return !this.open.draft.empty && !this.open.draft.sending && !this.open.view.busy;
  }

  follow(models: ModelInfo[]): void {
    const current = findModel(this.suggested);
    const isWriting = this.open?.draft.empty === false && current?.reason === null;
    const next = isWriting ? current.id : pickModel(current?.id ?? null, this.#knownModels, models);
    if (next !== current?.id) this.suggested = next;
    this.#knownModels = models;
  }

  refreshList = coalesced(() => this.list.ask(() => commands.listChats(this.search)));

  noteChange({ chat, is_growth }: Change): void {
    if (chat === this.open?.view.id) void this.open.view.refresh(is_growth);
    if (!is_growth) void this.refreshList();
  }

  /** Null gives the chat that has no message yet. Of several calls, the last counts. */
  async load(id: number | null): Promise<void> {
    const turn = ++this.#opened;
    const view = new View(await commands.openChat(id, PAGE));
    if (turn !== this.#opened) return;
    this.open = { view, draft: (this.#drafts[view.id] ??= new Draft(view.id, view.chat.draft)) };
    // Its changes were not followed while it was being read.
    void view.refresh();
  }

  async show(id: number | null): Promise<void> {
    await shell.attempt(async () => {
      await this.load(id);
      shell.openChat();
    });
  }

  /** Opens a new chat: with `model` if one is named, or else with the model that was last in use. */
  async startOver(model?: string): Promise<void> {
    if (this.model) this.suggested = this.picked;
    await this.show(null);
    if (model) await this.change({ model });
  }

  async act(action: Action): Promise<boolean> {
    return (await this.open?.view.act(action)) ?? false;
  }

  async change(changes: Partial<ChatOptions>): Promise<void> {
    if (this.open)
      await this.act({
        type: "set_options",
        options: { ...this.open.view.chat.options, ...changes },
      });
  }

  async send(): Promise<void> {
    if (!this.open || !this.canSend) return;
    const [{ view, draft }, model] = [this.open, this.picked];
    // A new chat would not be among the results.
    if (!view.chat.title) this.search = "";
    await draft.send(
      () => !draft.hasUnreadFiles && (!draft.hasImages || findModel(model)?.kind === "vlm"),
      async () => {
        // A model may have been picked a moment ago.
        await view.refresh();
        const { options } = view.chat;
        if (!options.model)
          await commands.actOnChat(view.id, {
            type: "set_options",
            options: { ...options, model },
          });
      },
    );
  }

  async delete(id: number): Promise<void> {
    await commands.actOnChat(id, { type: "delete" });
    await this.startOver();
  }
}

export const chat = new Chats();
