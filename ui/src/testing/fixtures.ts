import type { Attachment, FileInfo, ModelInfo, ModelSettings, ModelState } from "../bindings";

export const INHERIT_ALL: ModelSettings = {
  model_type_override: null,
  model_alias: null,
  is_pinned: null,
  is_default: null,
  ttl_seconds: null,
  max_context_window: null,
  max_tokens: null,
  kv_bits: null,
  stream_experts: null,
  use_peers: null,
  temperature: null,
  top_p: null,
  top_k: null,
  min_p: null,
  repetition_penalty: null,
  presence_penalty: null,
  enable_thinking: null,
  max_image_side: null,
  mtp_enabled: null,
  draft_model: null,
  prompt_lookup: null,
  system_prompt: null,
  truncate: null,
  chat_template_kwargs: null,
};

export function model(id: string, state: ModelState): ModelInfo {
  return {
    id,
    name: id,
    path: `/models/${id}`,
    family: "qwen3",
    kind: "llm",
    detected_kind: "llm",
    detection: "It has no vision tower.",
    kind_choices: [],
    has_mtp_head: false,
    has_experts: false,
    has_thinking_switch: false,
    repo: null,
    is_damaged: false,
    state,
    reason: state === "failed" || state === "missing" ? "Its weights are missing." : null,
    load_progress: null,
    size_bytes: 1,
    memory_bytes: 1,
    stages: [],
    tower_bytes: 0,
    tower_problem: null,
    quantization: null,
    settings: INHERIT_ALL,
    inherited: INHERIT_ALL,
    profiles: {},
  };
}

export function image(id: number): Attachment {
  return { id, name: `${id}.png`, width: 1, height: 1, thumbnail: "data:," };
}

export function pdf(id: number): FileInfo {
  const outline = { size_bytes: 1, pages: 1, seconds: null, has_pictures: false, has_sound: false };
  return {
    id,
    name: `${id}.pdf`,
    outline,
    choice: { pages: null, is_text_only: false },
    transcript: null,
  };
}

/** A promise that the test settles when it chooses. */
export function deferred<T>() {
  let resolve!: (value: T) => void;
  let reject!: (reason: unknown) => void;
  const promise = new Promise<T>((...settlers) => ([resolve, reject] = settlers));
  return { promise, resolve, reject };
}
