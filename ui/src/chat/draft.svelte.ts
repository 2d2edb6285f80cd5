import { commands, type Attached, type Draft as Stored, type DroppedFile } from "../bindings";
import { toFailure } from "../failure";
import { coalesced } from "./coalesce";
import { DraftFile } from "./draftFile.svelte";
import { readAsBase64, upload } from "./files";

const IMAGE_NAME = /\.(avif|bmp|gif|hei[cf]|jpe?g|png|tiff?|webp)$/i;

/** Holds an image's place in the order given. While `id` is null it may still prove another file. */
export type DraftImage = { key: symbol; name: string; id: number | null };

/** What is being written in one chat. Each change is saved as it is made. */
export class Draft {
  images = $state.raw<DraftImage[]>([]);
  files = $state.raw<DraftFile[]>([]);
  problems = $state.raw<string[]>([]);
  /** Enter was pressed, and the message has not been stored yet. */
  sending = $state(false);
  #text = $state("");
  #edits = $state.raw<Partial<Record<number, string>>>({});
  #reads: Promise<boolean>[] = [];
  #additions: Promise<unknown>[] = [];
  readonly #chat: number;

  constructor(chat: number, stored: Stored) {
    this.#chat = chat;
    this.#text = stored.text;
    this.#edits = stored.edits;
    this.images = stored.images.map((id) => ({ key: Symbol(), name: "image", id }));
    this.files = (stored.files ?? []).map((id) => new DraftFile(id));
  }

  get text(): string {
    return this.#text;
  }

  set text(text: string) {
    this.#text = text;
    void this.#save();
  }

  get empty(): boolean {
    return this.#text.trim() === "" && this.images.length + this.files.length === 0;
  }

  get hasImages(): boolean {
    return this.images.some(({ id, name }) => id !== null || IMAGE_NAME.test(name));
  }

  get isReading(): boolean {
    return (
      this.images.some(({ id }) => id === null) || this.files.some((file) => file.progress !== null)
    );
  }

  /** The model would refuse one of its files, or get nothing of it. */
  get hasUnreadFiles(): boolean {
    return this.files.some((file) => file.isUnheard || !!file.cost?.obstacle);
  }

  get imageIds(): number[] {
    return this.images.flatMap(({ id }) => id ?? []);
  }

  /** The text in a message's editor, if that is open. */
  edited(message: number): string | undefined {
    return this.#edits[message];
  }

  /** No text closes the editor. */
  edit(message: number, text?: string): void {
    this.#edits = { ...this.#edits, [message]: text };
    void this.#save();
  }

  addFiles(files: Iterable<File>): void {
    for (const file of files) {
      const { name } = file;
      this.#add(name, async () => {
        if (!IMAGE_NAME.test(name))
          return commands.attachIncoming(this.#chat, await upload(file), name);
        const attachment = await commands.attachImage(this.#chat, name, await readAsBase64(file));
        return { kind: "image", attachment };
      });
    }
  }

  addDropped(files: DroppedFile[]): void {
    for (const { name, number } of files)
      this.#add(name, () => commands.attachIncoming(this.#chat, number, name));
  }

  report(problem: string): void {
    this.problems = [...this.problems.filter((other) => other !== problem), problem];
  }

  async remove({ key, id }: DraftImage): Promise<void> {
    this.images = this.images.filter((image) => image.key !== key);
    await this.#save();
    if (id !== null) await commands.releaseAttachment(id);
  }

  async removeFile(file: DraftFile): Promise<void> {
    this.files = this.files.filter((other) => other !== file);
    await this.#save();
    await commands.releaseFile(file.id);
  }

  /** A message that is sent meanwhile waits for it. */
  transcribe(file: DraftFile): void {
    this.#follow(file.transcribe());
  }

  /**
   * Sends it to its own chat, whichever is shown by then. It waits for files that are being read,
   * and stays if one of them fails, so that none is left out unasked.
   */
  async send(canSend: () => boolean, before: () => Promise<void>): Promise<void> {
    this.sending = true;
    try {
      if (!(await this.#settle()) || this.empty || !canSend()) return;
      const [typed, images, ids, files] = [this.#text, this.images, this.imageIds, this.files];
      await Promise.all([before(), this.#save()]);
      await commands.actOnChat(this.#chat, {
        type: "send",
        text: typed.trim(),
        images: ids,
        files: files.map(({ id }) => id),
      });
      // Whatever was typed or added meanwhile begins the next message.
      this.images = this.images.filter((image) => !images.includes(image));
      this.files = this.files.filter((file) => !files.includes(file));
      this.text = this.#text.startsWith(typed) ? this.#text.slice(typed.length) : this.#text;
      this.problems = [];
    } catch (thrown) {
      this.report(toFailure(thrown).message);
    } finally {
      this.sending = false;
    }
  }

  #save = coalesced(async () => {
    const edits = this.#edits as Stored["edits"];
    const files = this.files.map(({ id }) => id);
    await commands
      .saveDraft(this.#chat, { text: this.#text, images: this.imageIds, files, edits })
      .catch((thrown: unknown) =>
        this.report(`The draft is not saved. ${toFailure(thrown).message}`),
      );
  });

  async #settle(): Promise<boolean> {
    while (this.#reads.length > 0) {
      const outcomes = await Promise.all(this.#reads);
      if (outcomes.includes(false)) return false;
    }
    return true;
  }

  #follow(work: Promise<boolean>): void {
    const read = work.finally(() => {
      this.#reads = this.#reads.filter((other) => other !== read);
    });
    this.#reads.push(read);
  }

  #add(name: string, attach: () => Promise<Attached>): void {
    const slot = { key: Symbol(), name, id: null };
    this.images = [...this.images, slot];
    const earlier = Promise.all(this.#additions);
    const read = this.#read(slot, attach, earlier);
    this.#additions = [earlier, read];
    this.#follow(read);
  }

  async #read(
    slot: DraftImage,
    attach: () => Promise<Attached>,
    earlier: Promise<unknown>,
  ): Promise<boolean> {
    try {
      const { kind, attachment } = await attach();
      const { id } = attachment;
      // Files keep the order that they were given in.
      if (kind === "file") await earlier;
      if (!this.images.includes(slot)) {
        await (kind === "file" ? commands.releaseFile(id) : commands.releaseAttachment(id));
      } else if (kind === "file") {
        this.images = this.images.filter((image) => image !== slot);
        this.files = [...this.files, new DraftFile(id, attachment)];
      } else {
        this.images = this.images.map((image) => (image === slot ? { ...slot, id } : image));
      }
      await this.#save();
      return true;
    } catch (thrown) {
      const { message } = toFailure(thrown);
      this.report(message.includes(slot.name) ? message : `${slot.name}: ${message}`);
      await this.remove(slot);
      return false;
    }
  }
}
