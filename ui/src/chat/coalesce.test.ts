import { expect, test } from "vitest";
import { deferred } from "../testing/fixtures";
import { coalesced } from "./coalesce";

test("calls during a run share one further run, which sees the latest value", async () => {
  const gate = deferred<null>();
  const seen: number[] = [];
  let value = 0;
  const run = coalesced(async () => {
    seen.push(value);
    await gate.promise;
  });
  void run();
  await Promise.resolve();
  const later = [1, 2, 3].map((next) => ((value = next), run()));
  gate.resolve(null);
  await later[0];
  expect(seen).toEqual([0, 3]);
});
