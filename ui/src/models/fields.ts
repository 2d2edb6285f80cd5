import type { ModelSettings } from "../bindings";

export type FieldKey = Exclude<keyof ModelSettings, "model_type_override">;

export type Field = {
  key: FieldKey;
  type: "text" | "json" | "whole" | "decimal" | "flag";
  label: string;
  hint?: string;
  /** What it means that neither the model nor its defaults give a value. */
  unset: string;
};

export const FIELD_GROUPS: { title: string; note?: string; fields: Field[] }[] = [
  {
    title: "Limits",
    note: "An empty field inherits the value shown in grey.",
    fields: [
      {
        key: "max_context_window",
        type: "whole",
        label: "Context window",
        hint: "In tokens",
        unset: "No limit",
      },
      {
        key: "max_tokens",
        type: "whole",
        label: "Longest reply",
        hint: "In tokens",
        unset: "No limit",
      },
      {
        key: "max_image_side",
        type: "whole",
        label: "Longest image side",
        hint: "In pixels",
        unset: "No limit",
      },
    ],
  },
  {
    title: "Sampling",
    fields: [
      { key: "temperature", type: "decimal", label: "Temperature", unset: "None" },
      { key: "top_p", type: "decimal", label: "Top P", unset: "None" },
      { key: "top_k", type: "whole", label: "Top K", unset: "None" },
      { key: "min_p", type: "decimal", label: "Min P", unset: "None" },
      { key: "repetition_penalty", type: "decimal", label: "Repetition penalty", unset: "None" },
      { key: "presence_penalty", type: "decimal", label: "Presence penalty", unset: "None" },
    ],
  },
  {
    title: "Availability",
    fields: [
      {
        key: "is_pinned",
        type: "flag",
        label: "Pinned",
        hint: "Never unloaded to make room",
        unset: "Default (off)",
      },
      {
        key: "ttl_seconds",
        type: "whole",
        label: "Unload when idle for",
        hint: "In seconds",
        unset: "Never",
      },
      {
        key: "is_default",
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
        type: "text",
        label: "Alias",
        hint: "Its name in the API",
        unset: "None",
      },
      { key: "enable_thinking", type: "flag", label: "Thinking", unset: "Default" },
      {
        key: "chat_template_kwargs",
        type: "json",
        label: "Chat template arguments",
        hint: "A JSON object",
        unset: "None",
      },
    ],
  },
];
