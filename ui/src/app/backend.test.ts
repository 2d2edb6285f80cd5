import { expect, test, vi } from "vitest";
import { Mirror } from "./backend.svelte";

test("an answer does not replace an event that overtook it", async () => {
  let emit: (event: { payload: string }) => void;
  const ask = async () => {
    emit({ payload: "new" });
    return "old";
  };
  const mirror = new Mirror(ask, async (callback) => (emit = callback));
  await mirror.refresh();
  expect(mirror.value).toBe("new");
});

test("a retry clears the problem and does not subscribe twice", async () => {
  const ask = vi.fn().mockRejectedValueOnce("down").mockResolvedValue("up");
  const subscribe = vi.fn();
  const mirror = new Mirror(ask, subscribe);
  await mirror.refresh();
  expect(mirror.problem).toBe("down");
  await mirror.refresh();
  expect([mirror.value, mirror.problem]).toEqual(["up", null]);
  expect(subscribe).toHaveBeenCalledOnce();
});
