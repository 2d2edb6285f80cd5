import { commands, type Attachment } from "../bindings";
import { toFailure } from "../failure";
import { readAsBase64 } from "./files";

/** Holds an image's place in the order given; `attachment` is null while it is being read. */
export type DraftImage = { key: symbol; name: string; attachment: Attachment | null };

/** The message being written. */
export class Draft {
  text = $state("");
  images = $state.raw<DraftImage[]>([]);
  problems = $state.raw<string[]>([]);
  /** How many tokens each attachment adds to a prompt, for the model that was last asked. */
  tokenCounts = $state<Record<number, number>>({});
  #countedFor: string | null = null;
  #reads: Promise<boolean>[] = [];

  get empty(): boolean {
    return this.text.trim() === "" && this.images.length === 0;
  }

  get imageTokens(): number {
    const count = ({ attachment }: DraftImage) =>
      (attachment && this.tokenCounts[attachment.id]) ?? 0;
    return this.images.reduce((sum, image) => sum + count(image), 0);
  }

  /** `model` is null if it cannot see. `variant` differs whenever its settings do. */
  async countTokens(model: string | null, variant: string): Promise<void> {
    if (this.#countedFor !== variant) [this.tokenCounts, this.#countedFor] = [{}, variant];
    const { tokenCounts } = this;
    const ids = this.images.flatMap(({ attachment }) => attachment?.id ?? []);
    for (const id of ids.filter((id) => !(id in tokenCounts))) {
      // If they cannot be counted, sending it says why.
      const tokens = model && (await commands.imageTokens(model, id).catch(() => null));
      if (tokens) tokenCounts[id] = tokens;
    }
  }

  addFiles(files: Iterable<File>): void {
    for (const file of files) {
      const image = { key: Symbol(), name: file.name, attachment: null };
      this.images = [...this.images, image];
      const read = this.#read(file, image).finally(() => {
        this.#reads = this.#reads.filter((other) => other !== read);
      });
      this.#reads.push(read);
    }
  }

  addAttachments(attachments: Attachment[]): void {
    const added = attachments.map((attachment) => ({
      key: Symbol(),
      name: attachment.name,
      attachment,
    }));
    this.images = [...this.images, ...added];
  }

  report(...problems: string[]): void {
    this.problems = [...this.problems, ...problems];
  }

  async remove({ key, attachment }: DraftImage): Promise<void> {
    this.images = this.images.filter((image) => image.key !== key);
    if (attachment) await commands.releaseAttachments([attachment.id]);
  }

  /** Waits for images still being read. False if one failed, so that it is not left out unasked. */
  async settle(): Promise<boolean> {
    while (this.#reads.length > 0) {
      const outcomes = await Promise.all(this.#reads);
      if (outcomes.includes(false)) return false;
    }
    return true;
  }

  take(): { text: string; images: Attachment[] } {
    const message = {
      text: this.text.trim(),
      images: this.images.flatMap((image) => image.attachment ?? []),
    };
    this.text = "";
    this.images = [];
    this.problems = [];
    return message;
  }

  async #read(file: File, slot: DraftImage): Promise<boolean> {
    try {
      const attachment = await commands.attachImage(file.name, await readAsBase64(file));
      const removedMeanwhile = !this.images.includes(slot);
      if (removedMeanwhile) await commands.releaseAttachments([attachment.id]);
      this.images = this.images.map((image) => (image === slot ? { ...slot, attachment } : image));
      return true;
    } catch (thrown) {
      const { message } = toFailure(thrown);
      this.report(message.includes(file.name) ? message : `${file.name}: ${message}`);
      await this.remove(slot);
      return false;
    }
  }
}
