import { expect, test } from "vitest";
import { toFailure } from "./failure";

test.each([
  [{ code: "invalid_image", message: "Not an image." }, "invalid_image", "Not an image."],
  ["invalid args", "unexpected", "invalid args"],
  [new DOMException("Not allowed.", "NotAllowedError"), "unexpected", "Not allowed."],
  [null, "unexpected", "null"],
])("%o becomes a failure", (thrown, code, message) => {
  expect(toFailure(thrown)).toEqual({ code, message });
});

test.each([
  "invalid args `settings` for command `save_profile`: invalid type: string, expected u32",
  "unexpected end of hex escape at line 1 column 52",
])("%s is reworded", (thrown) => {
  expect(toFailure(thrown).message).toMatch(/^Something that you entered/);
});
