import type { MemoryReading } from "../bindings";

export type Segment = { label: string; bytes: number; tone: "strong" | "soft" | "neutral" };

export function mlxSegments(reading: MemoryReading): Segment[] {
  return [
    { label: "MLX active", bytes: reading.mlx_active_bytes, tone: "strong" },
    { label: "MLX cache", bytes: reading.mlx_cache_bytes, tone: "soft" },
  ];
}

export function mlxBytes(reading: MemoryReading): number {
  return reading.mlx_active_bytes + reading.mlx_cache_bytes;
}

export function systemUsedBytes(reading: MemoryReading): number {
  return Math.max(0, reading.system_total_bytes - reading.system_available_bytes);
}

// The figures come from different counters, so a part can exceed its whole. No rest is negative.

export function processSegments(reading: MemoryReading): Segment[] {
  const rest = Math.max(0, reading.process_bytes - mlxBytes(reading));
  return [...mlxSegments(reading), { label: "Rest of Perch", bytes: rest, tone: "neutral" }];
}

export function systemSegments(reading: MemoryReading): Segment[] {
  const rest = Math.max(0, systemUsedBytes(reading) - reading.process_bytes);
  return [
    { label: "Perch", bytes: reading.process_bytes, tone: "strong" },
    { label: "Everything else", bytes: rest, tone: "neutral" },
  ];
}
