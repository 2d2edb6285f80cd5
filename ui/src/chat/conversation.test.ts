import { expect, test, vi } from "vitest";
import { commands, type ChatSummary } from "../bindings";
import { deferred, image } from "../testing/fixtures";
import { Conversation } from "./conversation.svelte";

const LLM = { id: "m", kind: "llm" } as const;
const VLM = { id: "m", kind: "vlm" } as const;
const DONE: ChatSummary = {
  finish: "stop",
  prompt_tokens: 3,
  completion_tokens: 2,
  tokens_per_second: 1,
};
const chat = vi.mocked(commands.chat);
const imagesLastSent = () => chat.mock.lastCall?.[1].flatMap((turn) => turn.images);

function answerWith(...pieces: string[]) {
  chat.mockImplementation(async (_model, _turns, updates) => {
    for (const text of pieces) updates.onmessage({ type: "text", text });
    return DONE;
  });
}

test("streams a reply and sends it back as history", async () => {
  answerWith("Hel", "lo");
  const conversation = new Conversation();
  await conversation.send(LLM, "Hi", []);
  await conversation.send(LLM, "Again", []);
  expect(chat.mock.lastCall?.[1].map((turn) => turn.text)).toEqual(["Hi", "Hello", "Again"]);
  expect(conversation.exchanges[1].reply.summary).toEqual(DONE);
  expect(conversation.busy).toBe(false);
});

test("images are left out only when asked, and return with a VLM", async () => {
  answerWith("Yes");
  const conversation = new Conversation();
  await conversation.send(LLM, "Look", [image(1)]);
  expect(imagesLastSent()).toEqual([1]);
  await conversation.retryWithoutImages(LLM);
  expect(imagesLastSent()).toEqual([]);
  await conversation.send(LLM, "And this", [image(2)]);
  expect(imagesLastSent()).toEqual([2]);
  await conversation.send(VLM, "Now?", []);
  expect(imagesLastSent()).toEqual([1, 2]);
  expect(conversation.exchanges.some((exchange) => exchange.imagesWithheld)).toBe(false);
});

test("a retry replaces the failed reply and ignores its late text", async () => {
  const failure = { code: "out_of_memory", message: "No room." };
  chat.mockRejectedValue(failure);
  const conversation = new Conversation();
  await conversation.send(LLM, "Hi", []);
  expect(conversation.exchanges[0].reply.failure).toEqual(failure);
  answerWith("Hello");
  await conversation.retry(LLM);
  chat.mock.calls[0][2].onmessage({ type: "text", text: "late" });
  expect(conversation.exchanges.map(({ reply }) => [reply.text, reply.failure])).toEqual([
    ["Hello", null],
  ]);
});

test("a cancelled request counts as stopped, not failed", async () => {
  chat.mockRejectedValue({ code: "cancelled", message: "Cancelled." });
  const conversation = new Conversation();
  await conversation.send(LLM, "Hi", []);
  const { summary, failure } = conversation.exchanges[0].reply;
  expect([summary?.finish, failure]).toEqual(["cancelled", null]);
});

test("clearing stops the reply, then releases its images", async () => {
  const request = deferred<ChatSummary>();
  chat.mockReturnValue(request.promise);
  const conversation = new Conversation();
  void conversation.send(VLM, "Look", [image(7)]);
  const cleared = conversation.clear();
  await new Promise((resolve) => setTimeout(resolve));
  expect(conversation.exchanges).toEqual([]);
  expect(commands.stopChat).toHaveBeenCalledOnce();
  expect(commands.releaseAttachments).not.toHaveBeenCalled();
  request.resolve(DONE);
  await cleared;
  expect(commands.releaseAttachments).toHaveBeenCalledWith([7]);
});
