import fc from "fast-check";
import { expect, test } from "vitest";
import { parseGigabytes, parseNumber, toGigabytes } from "./numbers";

test("what is shown reads back to within a megabyte", () => {
  fc.assert(
    fc.property(fc.integer({ min: 0, max: 2 ** 42 }), (bytes) => {
      expect(Math.abs(Number(parseGigabytes("Size", toGigabytes(bytes))) - bytes)).toBeLessThan(
        2 ** 20,
      );
    }),
  );
});

test("an empty field inherits, and anything else is refused by name", () => {
  expect(parseGigabytes("Size", " ")).toBeNull();
  for (const text of ["-1", "1e3", "lots", "."]) {
    expect(() => parseGigabytes("Size", text)).toThrow("Size:");
  }
});

test.each([
  ["1,5", "decimal", 1.5],
  [" -.5 ", "decimal", -0.5],
  ["1,000.5", "decimal", null],
  ["9".repeat(400), "decimal", null],
  ["4,096", "whole", 4096],
  ["1,5", "whole", null],
  ["0,500", "whole", null],
] as const)("%s as a %s number is %s", (text, type, number) => {
  expect(parseNumber(text, type)).toBe(number);
});
