import type { ReplySummary } from "./bindings";

const BYTE_UNITS = ["B", "KB", "MB", "GB", "TB"];
const FIRST_UNIT_WITH_DECIMALS = BYTE_UNITS.indexOf("GB");

/** Powers of 1024. A unit always has the same number of decimals, so live figures hold still. */
export function formatBytes(bytes: number): string {
  let amount = Math.max(0, bytes);
  let unit = 0;
  while (Math.round(amount) >= 1024 && unit < BYTE_UNITS.length - 1) {
    amount /= 1024;
    unit += 1;
  }
  return `${amount.toFixed(unit >= FIRST_UNIT_WITH_DECIMALS ? 2 : 0)} ${BYTE_UNITS[unit]}`;
}

export function formatShare(part: number, whole: number): string {
  return `${formatBytes(part)} of ${formatBytes(whole)}`;
}

/** Between 0 and 1 whatever the readings are: a total is 0 until it is known. */
export function fraction(part: number, whole: number): number {
  return whole > 0 ? Math.min(1, Math.max(0, part / whole)) : 0;
}

export function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}

export function counted(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatSeconds(seconds: number): string {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

export function formatStats(summary: ReplySummary): string {
  const { first_token_seconds: wait, tokens_per_second: speed } = summary;
  const written =
    counted(summary.completion_tokens, "token") +
    (speed === null ? "" : ` at ${speed.toFixed(1)}/s`);
  const read = `prompt of ${formatCount(summary.prompt_tokens)} (${formatCount(summary.cached_tokens)} cached)`;
  return `${written} · ${read}${wait === null ? "" : ` in ${formatSeconds(wait)}`}`;
}

/** As in 1:05 or 1:02:05. */
export function formatClock(seconds: number): string {
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const padded = (count: number) => String(count).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(whole % 60)}`;
}
