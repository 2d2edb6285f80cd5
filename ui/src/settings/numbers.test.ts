import fc from "fast-check";
import { expect, test } from "vitest";
import { parseGigabytes, toGigabytes } from "./numbers";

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
