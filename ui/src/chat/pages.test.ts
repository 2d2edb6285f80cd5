import { expect, test } from "vitest";
import { pagesWithin } from "./pages";

test("the pages that fit are the first ones, with their gaps kept", () => {
  const pages = [1, 2, 3, 8, 10, 11].map((number): [number, number] => [number, 10]);
  expect([9, 10, 45, 60].map((room) => pagesWithin(pages, room))).toEqual([
    null,
    "1",
    "1-3, 8",
    "1-3, 8, 10-11",
  ]);
});
