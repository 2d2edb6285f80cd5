import type { ModelInfo, ModelSettings } from "../bindings";
import { canChat } from "./status";

export type FieldKey = Exclude<keyof ModelSettings, "model_type_override">;

export type Field = {
  key: FieldKey;
  type: "text" | "lines" | "json" | "whole" | "decimal" | "flag" | "model" | "bits";
  label: string;
  hint?: string;
  /** What it means that neither the model nor its defaults give a value. */
  unset: string;
  /** The least and the most that a number may be. */
  range?: [number, number];
  /** It decides what is loaded or what it is called, so a profile cannot set it. */
  modelOnly?: true;
  /** Whether it has any effect on the model, if it has none on some. */
  suits?: (model: ModelInfo) => boolean;
};

export const LARGEST_WHOLE = 2 ** 32 - 1;

export const FIELD_GROUPS: { title: string; note?: string; fields: Field[] }[] = [
  {
    title: "Instructions",
    fields: [
      {
        key: "system_prompt",
        suits: canChat,
        type: "lines",
        label: "System prompt",
        hint: "For a chat that has none of its own",
        unset: "None",
      },
    ],
  },
  {
    title: "Limits",
    note: "An empty field inherits the value shown in grey.",
    fields: [
      {
        key: "max_context_window",
        suits: ({ kind }) => kind !== "speech",
        range: [2, LARGEST_WHOLE],
        type: "whole",
        label: "Context window",
        hint: "In tokens",
        unset: "No limit",
      },
      {
        key: "max_tokens",
        suits: canChat,
        range: [1, LARGEST_WHOLE],
        type: "whole",
        label: "Longest reply",
        hint: "In tokens",
        unset: "No limit",
      },
      {
        key: "kv_bits",
        suits: canChat,
        type: "bits",
        label: "KV cache",
        hint: "Fewer bits fit a longer context, and are less exact",
        unset: "Full precision",
      },
      {
        key: "max_image_side",
        suits: ({ kind }) => kind === "vlm",
        range: [16, 65_536],
        type: "whole",
        label: "Longest image side",
        hint: "In pixels",
        unset: "No limit",
      },
      {
        key: "truncate",
        suits: ({ kind }) => kind === "embedding" || kind === "reranker",
        type: "flag",
        label: "Truncate long inputs",
        hint: "Cuts them to fit, instead of refusing them",
        unset: "Default",
      },
    ],
  },
  {
    title: "Sampling",
    fields: [
      {
        key: "temperature",
        suits: canChat,
        range: [0, 100],
        type: "decimal",
        label: "Temperature",
        unset: "None",
      },
      {
        key: "top_p",
        suits: canChat,
        range: [0, 1],
        type: "decimal",
        label: "Top P",
        unset: "None",
      },
      { key: "top_k", suits: canChat, type: "whole", label: "Top K", unset: "None" },
      {
        key: "min_p",
        suits: canChat,
        range: [0, 1],
        type: "decimal",
        label: "Min P",
        unset: "None",
      },
      {
        key: "repetition_penalty",
        suits: canChat,
        range: [0.01, 100],
        type: "decimal",
        label: "Repetition penalty",
        unset: "None",
      },
      {
        key: "presence_penalty",
        suits: canChat,
        range: [-2, 2],
        type: "decimal",
        label: "Presence penalty",
        unset: "None",
      },
    ],
  },
  {
    title: "Speculative decoding",
    note: "Can make replies faster, by predicting several tokens and checking them at once.",
    fields: [
      {
        key: "mtp_enabled",
        suits: (model) => canChat(model) && model.has_mtp_head,
        modelOnly: true,
        type: "flag",
        label: "Multi-token prediction",
        hint: "Uses the model’s own MTP head",
        unset: "Default",
      },
      {
        key: "draft_model",
        suits: canChat,
        modelOnly: true,
        type: "model",
        label: "Draft model",
        hint: "A small one with the same tokenizer",
        unset: "None",
      },
      {
        key: "prompt_lookup",
        suits: canChat,
        type: "flag",
        label: "Prompt lookup",
        hint: "For replies that repeat the prompt",
        unset: "Default",
      },
    ],
  },
  {
    title: "When it does not fit",
    note: "Either is slower than having all of the model in this Mac’s memory.",
    fields: [
      {
        key: "stream_experts",
        suits: (model) => model.has_experts,
        modelOnly: true,
        type: "flag",
        label: "Read experts from disk",
        hint: "Keeps in memory only as many as fit",
        unset: "Default",
      },
      {
        key: "use_peers",
        suits: canChat,
        modelOnly: true,
        type: "flag",
        label: "Split over other Macs",
        hint: "The peers that Settings names",
        unset: "Only if needed",
      },
    ],
  },
  {
    title: "Availability",
    fields: [
      {
        key: "is_pinned",
        modelOnly: true,
        type: "flag",
        label: "Pinned",
        hint: "Never unloaded to make room",
        unset: "Default (off)",
      },
      {
        key: "ttl_seconds",
        modelOnly: true,
        range: [1, LARGEST_WHOLE],
        type: "whole",
        label: "Unload when idle for",
        hint: "In seconds",
        unset: "Never",
      },
      {
        key: "is_default",
        modelOnly: true,
        type: "flag",
        label: "Default model",
        hint: "Answers requests that name no model",
        unset: "Default (off)",
      },
    ],
  },
  {
    title: "Advanced",
    fields: [
      {
        key: "model_alias",
        modelOnly: true,
        type: "text",
        label: "Alias",
        hint: "Its name in the API",
        unset: "None",
      },
      {
        key: "enable_thinking",
        suits: (model) => canChat(model) && model.has_thinking_switch,
        type: "flag",
        label: "Thinking",
        unset: "Default",
      },
      {
        key: "chat_template_kwargs",
        suits: canChat,
        type: "json",
        label: "Chat template arguments",
        hint: "A JSON object",
        unset: "None",
      },
    ],
  },
];
