import { expect, test, vi } from "vitest";
import { commands, type Attachment } from "../bindings";
import { deferred, image } from "../testing/fixtures";
import { Draft } from "./draft.svelte";

vi.mock("./files");

function draftReading(...names: string[]) {
  const reads = names.map(() => deferred<Attachment>());
  vi.mocked(commands.attachImage).mockImplementation((name) => reads[names.indexOf(name)].promise);
  const draft = new Draft();
  draft.addFiles(names.map((name) => new File([], name)));
  return { draft, reads };
}

test("waits for every image and keeps the order they were given in", async () => {
  const { draft, reads } = draftReading("a.png", "b.png");
  reads[1].resolve(image(2));
  setTimeout(() => reads[0].resolve(image(1)));
  expect(await draft.settle()).toBe(true);
  expect(draft.take().images).toEqual([image(1), image(2)]);
  expect(draft.empty).toBe(true);
});

test("an image that fails holds the message back once, and says why", async () => {
  const { draft, reads } = draftReading("a.txt");
  draft.text = "Look";
  reads[0].reject({ code: "invalid_image", message: "Not an image." });
  expect(await draft.settle()).toBe(false);
  expect([draft.text, draft.images, draft.problems]).toEqual([
    "Look",
    [],
    ["a.txt: Not an image."],
  ]);
  expect(await draft.settle()).toBe(true);
});

test("an image removed while it is read is released", async () => {
  const { draft, reads } = draftReading("a.png");
  await draft.remove(draft.images[0]);
  reads[0].resolve(image(1));
  await draft.settle();
  expect(draft.images).toEqual([]);
  expect(commands.releaseAttachments).toHaveBeenCalledWith([1]);
});
