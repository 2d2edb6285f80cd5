import type { ModelInfo, ModelState } from "../bindings";
import { formatBytes } from "../format";

export const STATE_LABELS: Record<ModelState, string> = {
  unloaded: "Off",
  loading: "Loading…",
  loaded: "Loaded",
  failed: "Failed",
  missing: "Missing",
};

export function isInMemory(model: ModelInfo): boolean {
  return model.state === "loaded" || model.state === "loading";
}

/** A missing model stays switched on, so that it loads when its folder is back. */
export function isOn(model: ModelInfo): boolean {
  return isInMemory(model) || model.state === "missing";
}

export function isUsable(model: ModelInfo): boolean {
  return model.state !== "failed" && model.state !== "missing";
}

/** In the same words as the tray. Null for a missing model, whose size is not known. */
export function describeSize({ state, memory_bytes, size_bytes }: ModelInfo): string | null {
  if (state === "missing") return null;
  if (state === "failed") return `${formatBytes(size_bytes)} on disk`;
  return `${state === "loaded" ? "Uses" : "Needs"} ${formatBytes(memory_bytes)}`;
}

/** The model that would answer soonest. */
export function readiest(models: ModelInfo[]): ModelInfo | undefined {
  return (
    models.find((model) => model.state === "loaded") ??
    models.find(isInMemory) ??
    models.find((model) => model.reason === null) ??
    models.find(isUsable)
  );
}

export function canChat(model: ModelInfo): boolean {
  return model.kind === "llm" || model.kind === "vlm";
}

export function hasTower(model: ModelInfo): boolean {
  return model.tower_bytes > 0 && model.tower_problem === null;
}

/** `name` may name a profile. A setting can only shorten the model's own window. */
export function contextWindow(model: ModelInfo, name: string | null = null): number | null {
  const profile = model.profiles[name?.slice(model.id.length + 1) ?? ""];
  const set = profile?.max_context_window ?? model.settings.max_context_window;
  const own = model.inherited.max_context_window;
  return own && Math.min(own, set ?? own);
}
