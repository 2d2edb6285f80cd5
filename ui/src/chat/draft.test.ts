import { beforeEach, expect, test, vi } from "vitest";
import { commands, type Attached, type Attachment } from "../bindings";
import { deferred, image, pdf } from "../testing/fixtures";
import { Draft } from "./draft.svelte";

vi.mock("./files");
beforeEach(() => {
  vi.clearAllMocks();
  vi.mocked(commands.saveDraft).mockResolvedValue(null);
});

function draftReading(...names: string[]) {
  const reads = names.map(() => deferred<Attachment>());
  vi.mocked(commands.attachImage).mockImplementation(
    (_, name) => reads[names.indexOf(name)].promise,
  );
  const draft = new Draft(7, { text: "Look", images: [], edits: {} });
  draft.addFiles(names.map((name) => new File([], name)));
  const send = () =>
    draft.send(
      () => true,
      async () => {},
    );
  return { draft, reads, send };
}

test("waits for every image, and sends them in order to its own chat", async () => {
  const { draft, reads, send } = draftReading("a.png", "b.png");
  reads[1].resolve(image(2));
  setTimeout(() => reads[0].resolve(image(1)));
  await send();
  expect(commands.actOnChat).toHaveBeenCalledWith(7, {
    type: "send",
    text: "Look",
    images: [1, 2],
    files: [],
  });
  expect(draft.empty).toBe(true);
});

test("an image that fails holds the message back once, and says why", async () => {
  const { draft, reads, send } = draftReading("a.png");
  reads[0].reject({ code: "invalid_image", message: "Not an image." });
  await send();
  expect([draft.text, draft.images, draft.problems]).toEqual([
    "Look",
    [],
    ["a.png: Not an image."],
  ]);
  await send();
  expect(commands.actOnChat).toHaveBeenCalledOnce();
});

test("an image removed while it is read is released", async () => {
  const { draft, reads, send } = draftReading("a.png");
  await draft.remove(draft.images[0]);
  reads[0].resolve(image(1));
  await send();
  expect(commands.releaseAttachment).toHaveBeenCalledWith(1);
});

test("a message that cannot be stored stays, and so does what is typed as one is sent", async () => {
  const { draft, send } = draftReading();
  vi.mocked(commands.actOnChat).mockRejectedValueOnce({ message: "The disk is full." });
  await send();
  expect([draft.text, draft.problems]).toEqual(["Look", ["The disk is full."]]);
  vi.mocked(commands.actOnChat).mockImplementationOnce(() => {
    draft.text += "And";
    return Promise.resolve(null);
  });
  await send();
  expect(draft.text).toBe("And");
});

test("files are sent in the order given, whichever is read first", async () => {
  const { draft, send } = draftReading();
  const reads = [deferred<Attached>(), deferred<Attached>()];
  vi.mocked(commands.attachIncoming).mockImplementation((_, number) => reads[number].promise);
  draft.addDropped([0, 1].map((number) => ({ number, name: `${number}.pdf` })));
  expect(draft.hasImages).toBe(false);
  reads[1].resolve({ kind: "file", attachment: pdf(4) });
  setTimeout(() => reads[0].resolve({ kind: "file", attachment: pdf(5) }));
  await send();
  expect(commands.actOnChat).toHaveBeenCalledWith(7, {
    type: "send",
    text: "Look",
    images: [],
    files: [5, 4],
  });
  expect(draft.empty).toBe(true);
});
