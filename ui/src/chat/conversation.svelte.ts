import { Channel } from "@tauri-apps/api/core";
import {
  commands,
  type Attachment,
  type ChatSummary,
  type ChatUpdate,
  type ModelInfo,
} from "../bindings";
import { toFailure, type Failure } from "../failure";
import { fraction } from "../format";
import { toTurns } from "./turns";

type Responder = Pick<ModelInfo, "id" | "kind">;

const STOPPED_EARLY: ChatSummary = {
  finish: "cancelled",
  prompt_tokens: 0,
  completion_tokens: 0,
  tokens_per_second: null,
};

/** One attempt at an answer. A retry gets a new one, so late updates cannot leak into it. */
export class Reply {
  modelId = $state<string | null>(null);
  reasoning = $state("");
  text = $state("");
  promptProgress = $state<number | null>(null);
  summary = $state.raw<ChatSummary | null>(null);
  failure = $state.raw<Failure | null>(null);

  async stream(modelId: string, exchanges: Exchange[]): Promise<void> {
    this.modelId = modelId;
    try {
      const updates = new Channel<ChatUpdate>();
      updates.onmessage = (update) => {
        if (update.type === "text") this.text += update.text;
        else if (update.type === "reasoning") this.reasoning += update.text;
        else this.promptProgress = fraction(update.done, update.total);
      };
      this.summary = await commands.chat(modelId, toTurns(exchanges), updates);
    } catch (thrown) {
      const failure = toFailure(thrown);
      if (failure.code === "cancelled") this.summary = STOPPED_EARLY;
      else this.failure = failure;
    }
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
  exchanges = $state.raw<Exchange[]>([]);
  #streaming = $state.raw<Promise<void> | null>(null);

  get busy(): boolean {
    return this.#streaming !== null;
  }

  async send(model: Responder, text: string, images: Attachment[]): Promise<void> {
    if (this.busy) return;
    this.exchanges = [...this.exchanges, new Exchange(text, images)];
    await this.retry(model);
  }

  async retry(model: Responder): Promise<void> {
    await this.#answerLast(model, (exchange) => model.kind !== "vlm" && exchange.imagesWithheld);
  }

  async retryWithoutImages(model: Responder): Promise<void> {
    await this.#answerLast(model, () => true);
  }

  async stop(): Promise<void> {
    if (this.busy) await commands.stopChat();
  }

  async clear(): Promise<void> {
    const ids = this.exchanges.flatMap((exchange) => exchange.images.map((image) => image.id));
    this.exchanges = [];
    await this.stop();
    // A request that is still winding down may yet read its images.
    await this.#streaming;
    if (ids.length > 0) await commands.releaseAttachments(ids);
  }

  async #answerLast(model: Responder, withhold: (exchange: Exchange) => boolean): Promise<void> {
    const last = this.exchanges.at(-1);
    if (!last || this.busy) return;
    for (const exchange of this.exchanges) exchange.imagesWithheld = withhold(exchange);
    last.reply = new Reply();
    this.#streaming = last.reply.stream(model.id, this.exchanges);
    await this.#streaming;
    this.#streaming = null;
  }
}
