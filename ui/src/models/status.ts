import type { ModelInfo, ModelState } from "../bindings";

export const STATE_LABELS: Record<ModelState, string> = {
  unloaded: "Off",
  loading: "Loading…",
  loaded: "Loaded",
  failed: "Failed",
};

export function isOn(model: ModelInfo): boolean {
  return model.state === "loaded" || model.state === "loading";
}

export function isUsable(model: ModelInfo): boolean {
  return isOn(model) || (model.state === "unloaded" && model.reason === null);
}

/** The model that would answer soonest. */
export function readiest(models: ModelInfo[]): ModelInfo | undefined {
  return (
    models.find((model) => model.state === "loaded") ?? models.find(isOn) ?? models.find(isUsable)
  );
}

export function canChat(model: ModelInfo): boolean {
  return model.kind === "llm" || model.kind === "vlm";
}
