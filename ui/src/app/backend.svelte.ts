import { commands, events, type MemoryReading, type ModelInfo, type Overview } from "../bindings";
import { toFailure } from "../failure";

type Subscribe<T> = (callback: (event: { payload: T }) => void) => Promise<unknown>;

/** A copy of a value that the back end owns: asked for once, then kept current by an event. */
export class Mirror<T> {
  value = $state.raw<T | null>(null);
  problem = $state<string | null>(null);
  #subscribed = false;
  #updates = 0;
  #ask: () => Promise<T>;
  #subscribe: Subscribe<T>;

  constructor(ask: () => Promise<T>, subscribe: Subscribe<T>) {
    this.#ask = ask;
    this.#subscribe = subscribe;
  }

  async refresh(): Promise<void> {
    this.problem = null;
    try {
      if (!this.#subscribed) await this.#subscribe(({ payload }) => this.#accept(payload));
      this.#subscribed = true;
      const updatesBefore = this.#updates;
      const answer = await this.#ask();
      // An event that overtook the answer may be newer, and no later event would put it back.
      if (this.#updates === updatesBefore) this.#accept(answer);
    } catch (thrown) {
      this.problem = toFailure(thrown).message;
    }
  }

  #accept(value: T): void {
    this.#updates += 1;
    this.value = value;
    this.problem = null;
  }
}

export const overview = new Mirror<Overview>(
  () => commands.overview(),
  (callback) => events.overviewChanged.listen(callback),
);

export const memory = new Mirror<MemoryReading>(
  () => commands.memory(),
  (callback) => events.memoryChanged.listen(callback),
);

/** By its id, or by `id:profile`. */
export function findModel(name: string | null): ModelInfo | undefined {
  const models = overview.value?.models ?? [];
  const isProfile = ({ id, profiles }: ModelInfo) =>
    Object.keys(profiles).some((profile) => name === `${id}:${profile}`);
  return models.find(({ id }) => id === name) ?? models.find(isProfile);
}
