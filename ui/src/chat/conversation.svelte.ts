import { Channel } from "@tauri-apps/api/core";
import {
  commands,
  type Attachment,
  type Chat,
  type ChatUpdate,
  type ModelInfo,
  type ReplySummary,
} from "../bindings";
import { toFailure, type Failure } from "../failure";
import { fraction } from "../format";
import { toTurns } from "./turns";

/** `id` may name a profile. */
export type Responder = Pick<ModelInfo, "id" | "kind">;

const STOPPED_EARLY: ReplySummary = {
  finish: "cancelled",
  prompt_tokens: 0,
  cached_tokens: 0,
  completion_tokens: 0,
  first_token_seconds: null,
  tokens_per_second: null,
};
const INTERRUPTED = "Perch was closed before this reply was complete.";

/** One attempt at an answer. A retry gets a new one, so late updates cannot leak into it. */
export class Reply {
  modelId = $state<string | null>(null);
  reasoning = $state("");
  text = $state("");
  promptProgress = $state<number | null>(null);
  summary = $state.raw<ReplySummary | null>(null);
  failure = $state.raw<Failure | null>(null);

  #held: ChatUpdate[] = [];
  #resting = false;

  /** A long reply is slow to draw, so the window rests after each drawing for as long as it took. */
  take(update: ChatUpdate): void {
    this.#held.push(update);
    if (!this.#resting) this.#draw();
  }

  flush(): void {
    for (const update of this.#held.splice(0)) {
      if (update.type === "text") this.text += update.text;
      else if (update.type === "reasoning") this.reasoning += update.text;
      else this.promptProgress = fraction(update.done, update.total);
    }
  }

  #draw(): void {
    this.#resting = this.#held.length > 0;
    if (!this.#resting) return;
    const started = performance.now();
    this.flush();
    setTimeout(() => {
      setTimeout(() => {
        this.#draw();
      }, performance.now() - started);
    });
  }
}

/** A message from the user, and the model's reply to it. */
export class Exchange {
  readonly text: string;
  readonly images: Attachment[];
  /** The user chose to go on without these images. */
  imagesWithheld = $state(false);
  reply = $state.raw(new Reply());

  constructor(text: string, images: Attachment[]) {
    this.text = text;
    this.images = images;
  }
}

export class Conversation {
  /** Null until its first message is stored. */
  id = $state<number | null>(null);
  title = $state("");
  systemPrompt = $state("");
  exchanges = $state.raw<Exchange[]>([]);
  busy = $state(false);
  #stopped = false;
  /** How many of the exchanges the back end has. */
  #stored = 0;
  #onstored: () => void;

  constructor(onstored: () => void = () => {}) {
    this.#onstored = onstored;
  }

  restore(stored: Chat): this {
    [this.id, this.title, this.systemPrompt] = [stored.id, stored.title, stored.system_prompt];
    this.exchanges = stored.exchanges.map(({ text, images, withholds_images, reply }) => {
      const exchange = new Exchange(text, images);
      exchange.imagesWithheld = withholds_images;
      Object.assign(exchange.reply, {
        modelId: reply.model,
        reasoning: reply.reasoning,
        text: reply.text,
        summary: reply.summary,
        failure: reply.summary ? null : toFailure(reply.failure ?? INTERRUPTED),
      });
      return exchange;
    });
    this.#stored = this.exchanges.length;
    return this;
  }

  /** What the next prompt starts from, as far as the last counted reply tells. */
  get tokens(): number {
    const summaries = this.exchanges.map(({ reply }) => reply.summary);
    const last = summaries.findLast((summary) => summary?.prompt_tokens);
    return last ? last.prompt_tokens + last.completion_tokens : 0;
  }

  async send(model: Responder, text: string, images: Attachment[]): Promise<void> {
    if (this.busy) return;
    this.exchanges = [...this.exchanges, new Exchange(text, images)];
    await this.retry(model);
  }

  /** Replaces a message, and drops all that came after it. */
  async resend(model: Responder, exchange: Exchange, text: string): Promise<void> {
    if (this.busy) return;
    this.exchanges = this.exchanges.slice(0, this.exchanges.indexOf(exchange));
    await this.send(model, text, exchange.images);
  }

  async retry(model: Responder): Promise<void> {
    await this.#answerLast(model, (exchange) => model.kind !== "vlm" && exchange.imagesWithheld);
  }

  async retryWithoutImages(model: Responder): Promise<void> {
    await this.#answerLast(model, () => true);
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    if (this.busy) await commands.stopChat();
  }

  async setSystemPrompt(text: string): Promise<void> {
    if (this.id !== null) await commands.setSystemPrompt(this.id, text);
    this.systemPrompt = text;
  }

  async #answerLast(model: Responder, withhold: (exchange: Exchange) => boolean): Promise<void> {
    const last = this.exchanges.at(-1);
    if (!last || this.busy) return;
    for (const exchange of this.exchanges) exchange.imagesWithheld = withhold(exchange);
    const reply = (last.reply = new Reply());
    [reply.modelId, this.busy, this.#stopped] = [model.id, true, false];
    try {
      const place = await this.#store(model.id);
      const updates = new Channel<ChatUpdate>();
      updates.onmessage = (update) => reply.take(update);
      const turns = toTurns(this.exchanges, this.systemPrompt);
      reply.summary = this.#stopped
        ? STOPPED_EARLY
        : await commands.chat(place, model.id, turns, updates).finally(() => {
            reply.flush();
          });
    } catch (thrown) {
      const failure = toFailure(thrown);
      if (failure.code === "cancelled") reply.summary = STOPPED_EARLY;
      else reply.failure = failure;
    }
    this.busy = false;
  }

  /** Stores the last message, and any before it that could not be stored in its time. */
  async #store(model: string): Promise<{ chat: number; position: number }> {
    const last = this.exchanges.length - 1;
    const withheld = this.exchanges.map((exchange) => exchange.imagesWithheld);
    let chat = 0;
    for (const [position, { text, images }] of [...this.exchanges.entries()].slice(
      Math.min(this.#stored, last),
    )) {
      const message = { position, text, images: images.map((image) => image.id), model, withheld };
      chat = await commands.putMessage({
        ...message,
        chat: this.id,
        system_prompt: this.systemPrompt,
      });
      [this.id, this.#stored] = [chat, position + 1];
    }
    this.#onstored();
    return { chat, position: last };
  }
}
