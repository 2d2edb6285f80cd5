import fc from "fast-check";
import { expect, test } from "vitest";
import { formatBytes, formatStats, fraction } from "./format";

test.each([
  [0, "0 B"],
  [1023, "1023 B"],
  [1024, "1 KB"],
  [1024 ** 2 - 1, "1 MB"],
  [1.5 * 1024 ** 3, "1.50 GB"],
  [2048 * 1024 ** 4, "2048.00 TB"],
])("%d bytes read as %s", (bytes, text) => {
  expect(formatBytes(bytes)).toBe(text);
});

test("a size reads back to within its last digit", () => {
  const sizes = fc.nat(48).chain((bits) => fc.integer({ min: 0, max: 2 ** bits }));
  fc.assert(
    fc.property(sizes, (bytes) => {
      const [amount, unit] = formatBytes(bytes).split(" ");
      const scale = 1024 ** ["B", "KB", "MB", "GB", "TB"].indexOf(unit);
      const lastDigit = amount.includes(".") ? 0.01 : 1;
      expect(Math.abs(Number(amount) - bytes / scale)).toBeLessThanOrEqual(lastDigit * 0.501);
      expect(Number(amount)).toBeLessThan(1024);
    }),
  );
});

test("a fraction stays between 0 and 1", () => {
  fc.assert(
    fc.property(fc.integer(), fc.integer(), (part, whole) => {
      expect(fraction(part, whole)).toBeGreaterThanOrEqual(0);
      expect(fraction(part, whole)).toBeLessThanOrEqual(1);
    }),
  );
  expect([fraction(1, 4), fraction(0, 0)]).toEqual([0.25, 0]);
});

test("stats leave out a speed that was not measured", () => {
  const summary = {
    finish: "stop",
    prompt_tokens: 1900,
    cached_tokens: 4,
    completion_tokens: 1,
    first_token_seconds: 0.25,
  } as const;
  expect(formatStats({ ...summary, tokens_per_second: null })).toBe(
    "1 token · prompt of 1,900 (4 cached) in 250 ms",
  );
  expect(formatStats({ ...summary, tokens_per_second: 12.34 })).toContain("1 token at 12.3/s");
});
