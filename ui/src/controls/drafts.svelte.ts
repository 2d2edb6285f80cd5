import { SvelteMap } from "svelte/reactivity";

/** A form in Settings, or the form of a model's or a profile's settings. */
export type FormId = { section: string } | { model: string; profile: string };

type Fields = Record<string, unknown>;

/** By form. They outlive the forms, so that leaving one loses nothing. */
const edited = new SvelteMap<string, { form: FormId; edits: Fields }>();

/** The fields of one form that were edited and not yet saved. */
export class Draft<Edits extends Fields> {
  #form: FormId;
  #key: string;

  constructor(form: FormId) {
    this.#form = form;
    this.#key = JSON.stringify("section" in form ? [form.section] : [form.model, form.profile]);
  }

  get edits(): Partial<Edits> {
    return (edited.get(this.#key)?.edits ?? {}) as Partial<Edits>;
  }

  get isEdited(): boolean {
    return edited.has(this.#key);
  }

  set<Name extends keyof Edits>(name: Name, value: Edits[Name]): void {
    edited.set(this.#key, { form: this.#form, edits: { ...this.edits, [name]: value } });
  }

  clear(): void {
    edited.delete(this.#key);
  }
}

export function unsavedSections(): string[] {
  return [...edited.values()].flatMap(({ form }) => ("section" in form ? [form.section] : []));
}

/** An empty name stands for the model's own settings. */
export function unsavedProfiles(model: { id: string; profiles: object }): string[] {
  return [...edited.values()]
    .flatMap(({ form }) => ("model" in form && form.model === model.id ? [form.profile] : []))
    .filter((profile) => profile === "" || Object.hasOwn(model.profiles, profile));
}
