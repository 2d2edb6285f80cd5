import fc from "fast-check";
import { expect, test } from "vitest";
import { INHERIT_ALL } from "../testing/fixtures";
import { applyEdits, fieldText } from "./edits";
import { FIELD_GROUPS } from "./fields";

test("every setting but the type has a field", () => {
  const keys = FIELD_GROUPS.flatMap((group) => group.fields.map((field) => field.key));
  expect([...keys, "model_type_override"].sort()).toEqual(Object.keys(INHERIT_ALL).sort());
});

test("a value survives being shown and parsed", () => {
  const decimal = fc.double({ noNaN: true, min: 0, max: 100 }).filter((x) => !Object.is(x, -0));
  const values = fc.record({
    temperature: fc.option(decimal),
    top_k: fc.option(fc.nat()),
    enable_thinking: fc.option(fc.boolean()),
  });
  fc.assert(
    fc.property(values, (chosen) => {
      const edits = Object.fromEntries(
        Object.entries(chosen).map(([key, value]) => [key, fieldText(value)]),
      );
      expect(applyEdits(INHERIT_ALL, edits)).toEqual({
        settings: { ...INHERIT_ALL, ...chosen },
        problems: {},
      });
    }),
  );
});

test("a blank field inherits, and an untouched one keeps its value", () => {
  const saved = { ...INHERIT_ALL, model_type_override: "llm", top_p: 0.9, top_k: 20 } as const;
  expect(applyEdits(saved, { top_p: "  " }).settings).toEqual({ ...saved, top_p: null });
});

test("a system prompt keeps its lines", () => {
  const { settings } = applyEdits(INHERIT_ALL, { system_prompt: "Be brief.\n\n  - Be kind.\n" });
  expect(settings.system_prompt).toBe("Be brief.\n\n  - Be kind.");
});

test("a context window is at most the model's own", () => {
  const apply = (text: string) => applyEdits(INHERIT_ALL, { max_context_window: text }, 4096);
  expect(apply("4097").problems.max_context_window).toContain("4,096");
  expect(apply("4,096").settings.max_context_window).toBe(4096);
});

test.each([
  ["top_k", "1.5"],
  ["top_k", "-1"],
  ["max_tokens", "4294967296"],
  ["top_p", "1.5"],
  ["max_tokens", "0"],
  ["temperature", "warm"],
  ["temperature", "0,7,1"],
  ["temperature", "0x10"],
  ["temperature", "1e999"],
])("%s refuses %s", (key, text) => {
  expect(Object.keys(applyEdits(INHERIT_ALL, { [key]: text }).problems)).toEqual([key]);
});
