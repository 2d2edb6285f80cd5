import type { ChatSummary } from "./bindings";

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

export function formatStats(summary: ChatSummary): string {
  const tokens = (count: number) => (count === 1 ? "1 token" : `${count} tokens`);
  const parts = [tokens(summary.completion_tokens)];
  if (summary.tokens_per_second !== null) {
    parts.push(`${summary.tokens_per_second.toFixed(1)} tokens/s`);
  }
  parts.push(`prompt of ${tokens(summary.prompt_tokens)}`);
  return parts.join(" · ");
}
