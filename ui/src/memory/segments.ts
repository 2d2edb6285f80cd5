import type { Loan, MemoryReading, ModelInfo } from "../bindings";
import { isInMemory } from "../models/status";

export type Tone = "weights" | "tower" | "requests" | "caches" | "rest" | "others";
export type Segment = { label: string; bytes: number; tone: Tone; color?: string };

/** None is close to the orange of the requests, the teal of the caches, or a grey. */
const MODEL_COLORS = ["#0a7aff", "#af52de", "#34a847", "#ff2d55", "#a2845e", "#4b47c9"];

// The figures come from different counters, so a part can exceed its whole. No rest is negative.

function modelSegments(model: ModelInfo, index: number): Segment[] {
  const color = MODEL_COLORS[index % MODEL_COLORS.length];
  const tower = model.kind === "vlm" ? model.tower_bytes : 0;
  const weights: Segment = {
    label: model.name,
    bytes: model.memory_bytes - tower,
    tone: "weights",
    color,
  };
  return tower > 0
    ? [weights, { label: `${model.name}, vision`, bytes: tower, tone: "tower", color }]
    : [weights];
}

/** All that Perch holds, and then all that other apps do. */
export function segments(reading: MemoryReading, models: ModelInfo[], loans: Loan[]): Segment[] {
  const { prefix_ram_bytes, image_ram_bytes, expert_ram_bytes } = reading.caches;
  const loaded = models.filter(isInMemory);
  const lent = ({ model, memory_bytes }: Loan, index: number): Segment => ({
    label: `${model}, lent`,
    bytes: memory_bytes,
    tone: "weights",
    color: MODEL_COLORS[(loaded.length + index) % MODEL_COLORS.length],
  });
  const known: Segment[] = [
    ...loaded.flatMap(modelSegments),
    ...loans.map(lent),
    { label: "Running requests", bytes: reading.request_bytes, tone: "requests" },
    {
      label: "Caches",
      bytes: prefix_ram_bytes + image_ram_bytes + expert_ram_bytes + reading.mlx_cache_bytes,
      tone: "caches",
    },
  ];
  const rest = reading.process_bytes - known.reduce((sum, { bytes }) => sum + bytes, 0);
  const others =
    reading.system_total_bytes - reading.system_available_bytes - reading.process_bytes;
  return [
    ...known,
    { label: "Rest of Perch", bytes: Math.max(0, rest), tone: "rest" },
    { label: "Other apps", bytes: Math.max(0, others), tone: "others" },
  ];
}
