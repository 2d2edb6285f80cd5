// The back end's commands, events and types. tauri-specta regenerates this file.
import { invoke, type Channel } from "@tauri-apps/api/core";
import { listen, type EventCallback } from "@tauri-apps/api/event";

export type Failure = { code: string; message: string };
export type Kind = "llm" | "vlm";
export type ModelState = "unloaded" | "loading" | "loaded" | "failed";
export type ModelSettings = {
  model_type_override: Kind | null;
  model_alias: string | null;
  max_context_window: number | null;
  max_tokens: number | null;
  temperature: number | null;
  top_p: number | null;
  top_k: number | null;
  min_p: number | null;
  repetition_penalty: number | null;
  presence_penalty: number | null;
  enable_thinking: boolean | null;
  max_image_side: number | null;
  chat_template_kwargs: string | null;
};
export type ModelInfo = {
  id: string;
  name: string;
  path: string;
  family: string;
  kind: Kind;
  detected_kind: Kind;
  detection: string;
  state: ModelState;
  reason: string | null;
  load_progress: number | null;
  size_bytes: number;
  memory_bytes: number;
  tower_bytes: number;
  tower_problem: string | null;
  quantization: string | null;
  settings: ModelSettings;
  inherited: ModelSettings;
};
export type Folder = { path: string; origin: "perch" | "added" | "hub" | "flag" };
export type Notice = { id: number; text: string };
export type Download = { repo: string; done_bytes: number; total_bytes: number };
export type Starter = { repo: string; name: string; size_bytes: number; summary: string };
export type HubSettings = { endpoint: string | null; token: string | null; cache_dir: string | null };
export type Overview = {
  models: ModelInfo[];
  folders: Folder[];
  notices: Notice[];
  download: Download | null;
  starter: Starter;
  hub: HubSettings;
  api_address: string | null;
};
export type MemoryReading = {
  mlx_active_bytes: number;
  mlx_cache_bytes: number;
  mlx_peak_bytes: number;
  process_bytes: number;
  system_total_bytes: number;
  system_available_bytes: number;
  working_set_bytes: number | null;
  ceiling_bytes: number;
  reserved_bytes: number;
};
export type Attachment = { id: number; name: string; width: number; height: number; thumbnail: string };
export type Turn = { role: "system" | "user" | "assistant"; text: string; images: number[] };
export type ChatUpdate = { type: "progress"; done: number; total: number } | { type: "text"; text: string };
export type ChatSummary = {
  finish: "stop" | "length" | "cancelled";
  prompt_tokens: number;
  completion_tokens: number;
  tokens_per_second: number | null;
};

export const commands = {
  overview: () => invoke<Overview>("overview"),
  memory: () => invoke<MemoryReading>("memory"),
  setModelOn: (id: string, on: boolean) => invoke<null>("set_model_on", { id, on }),
  treatAs: (id: string, kind: Kind | null) => invoke<null>("treat_as", { id, kind }),
  saveModelSettings: (id: string, settings: ModelSettings) => invoke<null>("save_model_settings", { id, settings }),
  addFolder: () => invoke<null>("add_folder"),
  removeFolder: (path: string) => invoke<null>("remove_folder", { path }),
  download: (repo: string) => invoke<string>("download", { repo }),
  cancelDownload: () => invoke<void>("cancel_download"),
  saveHubSettings: (hub: HubSettings) => invoke<null>("save_hub_settings", { hub }),
  dismissNotice: (id: number) => invoke<void>("dismiss_notice", { id }),
  attachImage: (name: string, base64: string) => invoke<Attachment>("attach_image", { name, base64 }),
  releaseAttachments: (ids: number[]) => invoke<void>("release_attachments", { ids }),
  chat: (model: string, turns: Turn[], updates: Channel<ChatUpdate>) => invoke<ChatSummary>("chat", { model, turns, updates }),
  stopChat: () => invoke<void>("stop_chat"),
};

const event = <T>(name: string) => ({ listen: (callback: EventCallback<T>) => listen(name, callback) });

export const events = {
  overviewChanged: event<Overview>("overview-changed"),
  memoryChanged: event<MemoryReading>("memory-changed"),
  chatRequested: event<null>("chat-requested"),
  filesHovering: event<boolean>("files-hovering"),
  filesDropped: event<{ attachments: Attachment[]; problems: string[] }>("files-dropped"),
};
