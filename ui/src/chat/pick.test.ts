import { expect, test } from "vitest";
import type { ModelState } from "../bindings";
import { model } from "../testing/fixtures";
import { pickModel } from "./pick";

const list = (states: string) =>
  states.split(" ").map((state, index) => model("ab"[index], state as ModelState));

test.each([
  ["defaults to a loaded model", null, "unloaded loaded", "unloaded loaded", "b"],
  ["defaults to a usable model", null, "failed unloaded", "failed unloaded", "b"],
  ["replaces a model that is gone", "b", "unloaded loaded", "unloaded", "a"],
  ["follows a model being switched on", "a", "unloaded unloaded", "unloaded loading", "b"],
  ["follows a model that the pick was unloaded for", "a", "loaded loading", "unloaded loaded", "b"],
  ["leaves a broken model for the first usable one", "a", "failed", "failed unloaded", "b"],
  ["passes over a missing model", null, "missing unloaded", "missing unloaded", "b"],
  ["leaves a missing pick for one switched on", "a", "missing unloaded", "missing loading", "b"],
  ["keeps a pick whose folder has just gone", "a", "loaded loaded", "missing loaded", "a"],
  ["keeps a loaded pick", "a", "loaded unloaded", "loaded loading", "a"],
  ["keeps a deliberate unloaded pick", "a", "unloaded loaded", "unloaded loaded", "a"],
  ["keeps a pick made while another loads", "a", "unloaded loading", "unloaded loaded", "a"],
  ["keeps a pick that has just failed", "a", "loading loaded", "failed loaded", "a"],
])("%s", (_, picked, before, now, expected) => {
  expect(pickModel(picked, list(before), list(now))).toBe(expected);
});

test("picks nothing from nothing", () => {
  expect(pickModel("a", list("loaded"), [])).toBeNull();
});
