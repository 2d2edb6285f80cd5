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
