import { findModel } from "../app/backend.svelte";
import type { Room } from "../bindings";
import { formatBytes } from "../format";

const names = (ids: string[]) => ids.map((id) => findModel(id)?.name ?? id).join(", ");

/** What stands in the way of a load, short enough for a row of the list. */
export function summarizeRoom(room: Room): string | null {
  switch (room.verdict) {
    case "loaded":
    case "fits":
      return null;
    case "evicts":
      return `Will turn off ${names(room.models)}`;
    case "waits":
      return "Will wait for running requests";
    case "too_large":
      return "Too large to load";
  }
}

export function describeRoom(room: Room): string {
  switch (room.verdict) {
    case "loaded":
      return "It is loaded.";
    case "fits":
      return "It fits now.";
    case "evicts":
      return `Loading it will turn off ${names(room.models)}.`;
    case "waits":
      return "It fits once the running requests finish.";
    case "too_large":
      return `It does not fit: at most ${formatBytes(room.most_bytes)} can be freed.`;
  }
}
