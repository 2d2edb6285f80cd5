/**
 * Runs `work` one call at a time. Calls that come meanwhile share one further run, which their
 * promise waits for. `work` reports its own failures.
 */
export function coalesced(work: () => Promise<void>): () => Promise<void> {
  let running = Promise.resolve();
  let next: Promise<void> | null = null;
  return () =>
    (next ??= running =
      running.then(() => {
        next = null;
        return work();
      }));
}
