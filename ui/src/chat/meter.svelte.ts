import { untrack } from "svelte";
import { Query } from "../app/query.svelte";
import { commands } from "../bindings";
import { servers } from "../mcp/servers";
import { chat, type OpenChat } from "./chat.svelte";

/** Typing is counted once it pauses. */
const PAUSE_MS = 250;

/** How many tokens the open chat and its draft take, counted by the model's own tokenizer. */
export class Meter {
  /** By attachment. */
  imageTokens = $state<Partial<Record<number, number>>>({});
  #history = new Query<number>();
  #text = new Query<number>();
  #open: () => OpenChat;

  constructor(open: () => OpenChat) {
    this.#open = open;
    const { picked, model } = $derived(chat);
    const { view, draft } = $derived(open());
    const variant = $derived(
      JSON.stringify([picked, model?.kind, model?.settings, model?.profiles]),
    );
    const contents = $derived(view.busy ? null : JSON.stringify({ ...view.chat, draft: null }));
    const isKnown = $derived(!!model);

    $effect(() => {
      void [variant, servers.value];
      const name = isKnown && contents && picked;
      if (name) untrack(() => void this.#history.ask(() => commands.contextTokens(view.id, name)));
    });

    $effect(() => {
      const [name, text] = [isKnown && picked, draft.text.trim()];
      if (!name || !text) return untrack(() => this.#text.clear());
      const timer = setTimeout(
        () => void this.#text.ask(() => commands.textTokens(name, text)),
        PAUSE_MS,
      );
      return () => clearTimeout(timer);
    });

    $effect(() => {
      void variant;
      const name = isKnown && picked;
      let isCurrent = true;
      for (const file of draft.files.filter(({ info }) => info)) {
        // If it cannot be counted, sending it says why.
        const counted = name
          ? commands.fileCost(name, file.id).catch(() => null)
          : Promise.resolve(null);
        void counted.then((cost) => isCurrent && (file.cost = cost));
      }
      return () => (isCurrent = false);
    });

    let countedFor = "";
    $effect(() => {
      const ids = draft.imageIds;
      if (countedFor !== variant) [this.imageTokens, countedFor] = [{}, variant];
      untrack(() => void (picked && model?.kind === "vlm" && this.#countImages(picked, ids)));
    });
  }

  /** Null while it is unknown. */
  get used(): number | null {
    const { view, draft } = this.#open();
    const growing = view.live?.find(({ reply }) => reply.model === chat.picked)?.context_tokens;
    const history = growing || this.#history.value;
    const images = draft.imageIds.reduce((sum, id) => sum + (this.imageTokens[id] ?? 0), 0);
    const files = draft.files.reduce((sum, file) => sum + (file.cost?.tokens ?? 0), 0);
    return history === null ? null : history + (this.#text.value ?? 0) + images + files;
  }

  async #countImages(model: string, ids: number[]): Promise<void> {
    const counts = this.imageTokens;
    for (const id of ids.filter((id) => !(id in counts))) {
      // If they cannot be counted, sending it says why.
      const tokens = await commands.imageTokens(model, id).catch(() => null);
      if (tokens) counts[id] = tokens;
    }
  }
}
