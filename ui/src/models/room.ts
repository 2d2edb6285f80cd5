import { findModel, overview } from "../app/backend.svelte";
import type { Fit, ModelInfo, Room, Stage } from "../bindings";
import { formatBytes } from "../format";
import { canChat } from "./status";

const names = (ids: string[]) => ids.map((id) => findModel(id)?.name ?? id).join(", ");

/** What stands in the way of a load, short enough for a row of the list. */
export function summarizeRoom({ room, streamed_bytes }: Fit, maySplit: boolean): string | null {
  switch (room.verdict) {
    case "loaded":
    case "fits":
      return null;
    case "evicts":
      return `Will turn off ${names(room.models)}`;
    case "waits":
      return "Will wait for running requests";
    case "too_large":
      if (maySplit) return "Will be split over other Macs";
      return streamed_bytes === null ? "Too large to load" : "Fits with experts read from disk";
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

/** Whether peers will be asked for memory if it does not fit. */
export function maySplit(model: ModelInfo): boolean {
  const peers = [overview.value?.peers, overview.value?.peer_flags];
  const { use_peers, stream_experts } = model.settings;
  return (
    peers.some((own) => own?.urls?.length) &&
    canChat(model) &&
    use_peers !== false &&
    !stream_experts
  );
}

export function describeLayers({ first_layer: first, last_layer: last }: Stage): string {
  return first === last ? `Layer ${first}` : `Layers ${first}–${last}`;
}
