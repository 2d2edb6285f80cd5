import { toFailure } from "../failure";

/** The answer to a question for the back end. Of several in flight, the last one asked counts. */
export class Query<T> {
  value = $state.raw<T | null>(null);
  problem = $state<string | null>(null);
  waiting = $state(false);
  #asked = 0;

  async ask(question: () => Promise<T>): Promise<void> {
    const turn = ++this.#asked;
    this.waiting = true;
    const [value, problem] = await question().then(
      (answer) => [answer, null] as const,
      (thrown: unknown) => [null, toFailure(thrown).message] as const,
    );
    if (turn !== this.#asked) return;
    [this.value, this.problem, this.waiting] = [value, problem, false];
  }

  clear(): void {
    this.#asked += 1;
    [this.value, this.problem, this.waiting] = [null, null, false];
  }
}

const POLL_MS = 2000;

/** Asks again while its component is shown, and whenever what `dependsOn` reads has changed. */
export function polled<T>(question: () => Promise<T>, dependsOn?: () => unknown): Query<T> {
  const query = new Query<T>();
  $effect(() => {
    dependsOn?.();
    void query.ask(question);
    const timer = setInterval(() => document.hidden || query.ask(question), POLL_MS);
    return () => clearInterval(timer);
  });
  return query;
}
