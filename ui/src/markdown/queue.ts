// Loads KaTeX at its first use, and typesets in slices, so that a long chat opens at once.
type Typesetter = typeof import("./typeset");
type Job = (typesetter: Typesetter) => void;

const SLICE_MILLISECONDS = 12;
const waiting = new Set<Job>();
let loading: Promise<Typesetter> | undefined;
let working = false;

/** Returns a function that cancels the job. */
export function whenReady(job: Job): () => void {
  waiting.add(job);
  if (!working) void work();
  return () => waiting.delete(job);
}

async function load(): Promise<Typesetter> {
  const [typesetter, { addFonts }] = await Promise.all([import("./typeset"), import("./fonts")]);
  await addFonts();
  return typesetter;
}

async function work() {
  working = true;
  try {
    const typesetter = await (loading ??= load());
    while (waiting.size) {
      const deadline = performance.now() + SLICE_MILLISECONDS;
      // The newest first: a chat opens at its end.
      for (const job of [...waiting].reverse()) {
        waiting.delete(job);
        job(typesetter);
        if (performance.now() > deadline) break;
      }
      if (waiting.size) await new Promise((resolve) => setTimeout(resolve));
    }
  } finally {
    working = false;
  }
}
