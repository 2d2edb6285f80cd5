import type { Fit, ModelInfo } from "../bindings";
import { isInMemory } from "./status";

type Filter = { label: string; keeps: (model: ModelInfo, fit?: Fit) => boolean };

export const FILTERS = {
  all: { label: "All", keeps: () => true },
  on: { label: "Loaded", keeps: isInMemory },
  fits: {
    label: "Fits now",
    keeps: (model, fit) => isInMemory(model) || fit?.room.verdict === "fits",
  },
  vlm: { label: "VLMs", keeps: ({ kind }) => kind === "vlm" },
  llm: { label: "LLMs", keeps: ({ kind }) => kind === "llm" },
  embedding: { label: "Embedding", keeps: ({ kind }) => kind === "embedding" },
  reranker: { label: "Rerankers", keeps: ({ kind }) => kind === "reranker" },
  speech: { label: "Speech", keeps: ({ kind }) => kind === "speech" },
  failed: { label: "Failed", keeps: ({ state }) => state === "failed" },
  missing: { label: "Missing", keeps: ({ state }) => state === "missing" },
} satisfies Record<string, Filter>;

/** Every word must occur in one of its names, its family or its quantization. */
export function matches(model: ModelInfo, search: string): boolean {
  const names = [
    model.id,
    model.name,
    model.settings.model_alias,
    model.family,
    model.quantization,
  ];
  const text = names.join(" ").toLowerCase();
  return search
    .toLowerCase()
    .split(/[\s/]+/)
    .every((word) => text.includes(word));
}
