import { commands, type Attachment, type Draft as Stored, type DroppedFile } from "../bindings";
import { toFailure } from "../failure";
import { coalesced } from "./coalesce";
import { readAsBase64 } from "./files";

/** Holds an image's place in the order given; `id` is null while it is being read. */
export type DraftImage = { key: symbol; name: string; id: number | null };

/** What is being written in one chat. Each change is saved as it is made. */
export class Draft {
  images = $state.raw<DraftImage[]>([]);
  problems = $state.raw<string[]>([]);
  /** Enter was pressed, and the message has not been stored yet. */
  sending = $state(false);
  #text = $state("");
  #edits = $state.raw<Partial<Record<number, string>>>({});
  #reads: Promise<boolean>[] = [];
  readonly #chat: number;

  constructor(chat: number, stored: Stored) {
    this.#chat = chat;
    this.#text = stored.text;
    this.#edits = stored.edits;
    this.images = stored.images.map((id) => ({ key: Symbol(), name: "image", id }));
  }

  get text(): string {
    return this.#text;
  }

  set text(text: string) {
    this.#text = text;
    void this.#save();
  }

  get empty(): boolean {
    return this.#text.trim() === "" && this.images.length === 0;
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
      this.#add(file.name, async () =>
        commands.attachImage(this.#chat, file.name, await readAsBase64(file)),
      );
    }
  }

  addDropped(files: DroppedFile[]): void {
    for (const { name, number } of files)
      this.#add(name, () => commands.attachDropped(this.#chat, number));
  }

  report(problem: string): void {
    this.problems = [...this.problems.filter((other) => other !== problem), problem];
  }

  async remove({ key, id }: DraftImage): Promise<void> {
    this.images = this.images.filter((image) => image.key !== key);
    await this.#save();
    if (id !== null) await commands.releaseAttachment(id);
  }

  /**
   * Sends it to its own chat, whichever is shown by then. It waits for images that are being read,
   * and stays if one of them fails, so that none is left out unasked.
   */
  async send(canSend: () => boolean, before: () => Promise<void>): Promise<void> {
    this.sending = true;
    try {
      if (!(await this.#settle()) || this.empty || !canSend()) return;
      const [typed, images, ids] = [this.#text, this.images, this.imageIds];
      await Promise.all([before(), this.#save()]);
      await commands.actOnChat(this.#chat, { type: "send", text: typed.trim(), images: ids });
      // Whatever was typed or added meanwhile begins the next message.
      this.images = this.images.filter((image) => !images.includes(image));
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
    await commands
      .saveDraft(this.#chat, { text: this.#text, images: this.imageIds, edits })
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

  #add(name: string, attach: () => Promise<Attachment>): void {
    const slot = { key: Symbol(), name, id: null };
    this.images = [...this.images, slot];
    const read = this.#read(slot, attach).finally(() => {
      this.#reads = this.#reads.filter((other) => other !== read);
    });
    this.#reads.push(read);
  }

  async #read(slot: DraftImage, attach: () => Promise<Attachment>): Promise<boolean> {
    try {
      const { id } = await attach();
      const removedMeanwhile = !this.images.includes(slot);
      if (removedMeanwhile) await commands.releaseAttachment(id);
      this.images = this.images.map((image) => (image === slot ? { ...slot, id } : image));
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
