import {
  commands,
  type Action,
  type Chat,
  type ChatView,
  type LiveReply,
  type Reply,
} from "../bindings";
import { toFailure } from "../failure";
import { coalesced } from "./coalesce";

/** How many exchanges a chat opens with, and how many more each scroll to the top brings. */
export const PAGE = 10;

/** A copy of one chat, which the back end owns. It changes only by asking again. */
export class View {
  chat: Chat;
  /** Null unless the chat is being answered. */
  live: LiveReply[] | null;
  /** Why the last action failed, or the chat could not be read. */
  problem = $state<string | null>(null);
  readonly id: number;
  #isStale = false;
  #wanted = PAGE;

  constructor({ chat, live }: ChatView) {
    this.id = chat.id;
    this.chat = $state.raw(chat);
    this.live = $state.raw(live);
  }

  get busy(): boolean {
    return this.live !== null;
  }

  /** Set while that reply is being written. */
  progress({ id }: Reply): LiveReply | undefined {
    return this.live?.find(({ reply }) => reply.id === id);
  }

  /** With `isGrowth`, only the replies that are being written have changed. */
  refresh(isGrowth = false): Promise<void> {
    this.#isStale ||= !isGrowth;
    return this.#pull();
  }

  async showEarlier(): Promise<void> {
    this.#wanted = this.chat.exchanges.length + PAGE;
    await this.refresh();
  }

  async act(action: Action): Promise<boolean> {
    this.problem = null;
    try {
      await commands.actOnChat(this.id, action);
      await this.refresh();
      return true;
    } catch (thrown) {
      this.problem = toFailure(thrown).message;
      return false;
    }
  }

  #pull = coalesced(async () => {
    try {
      const live = this.#isStale ? null : await commands.liveReplies(this.id);
      const started = performance.now();
      if (live === null) return await this.#read();
      this.live = live;
      // A long reply is slow to draw, so the window rests after each drawing for as long as it took.
      await new Promise((rested) =>
        setTimeout(() => setTimeout(rested, performance.now() - started)),
      );
    } catch (thrown) {
      this.problem = toFailure(thrown).message;
    }
  });

  async #read(): Promise<void> {
    this.#isStale = false;
    // One more than is shown, so that a new message pushes none off the top.
    const count = Math.max(this.#wanted, this.chat.exchanges.length + 1);
    const { chat, live } = await commands.openChat(this.id, count);
    const surplus = Math.min(
      this.chat.earlier - chat.earlier,
      chat.exchanges.length - this.#wanted,
    );
    if (surplus > 0) {
      chat.exchanges = chat.exchanges.slice(surplus);
      chat.earlier += surplus;
    }
    [this.chat, this.live] = [chat, live];
  }
}
