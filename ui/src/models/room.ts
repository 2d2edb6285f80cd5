import { findModel } from "../app/backend.svelte";
import type { Room } from "../bindings";
import { formatBytes } from "../format";

export const ROOM_LABELS: Record<Room["verdict"], string> = {
  loaded: "Loaded",
  fits: "Fits",
  evicts: "Evicts",
  waits: "Must wait",
  too_large: "Too large",
};

export function describeRoom(room: Room): string {
  switch (room.verdict) {
    case "loaded":
      return "It is loaded.";
    case "fits":
      return "It fits now.";
    case "evicts":
      return `It fits after unloading ${room.models.map((id) => findModel(id)?.name ?? id).join(", ")}.`;
    case "waits":
      return "It fits once the running requests are over.";
    case "too_large":
      return `It does not fit: at most ${formatBytes(room.most_bytes)} can be freed.`;
  }
}
