import { expect, test, vi } from "vitest";
import { commands, type ReplySummary } from "../bindings";
import { deferred, image } from "../testing/fixtures";
import { Conversation } from "./conversation.svelte";

const LLM = { id: "m", kind: "llm" } as const;
const VLM = { id: "m", kind: "vlm" } as const;
const DONE: ReplySummary = {
  finish: "stop",
  prompt_tokens: 3,
  cached_tokens: 0,
  first_token_seconds: 1,
  completion_tokens: 2,
  tokens_per_second: 1,
};
const chat = vi.mocked(commands.chat);
const imagesLastSent = () => chat.mock.lastCall?.[2].flatMap((turn) => turn.images);

function answerWith(...pieces: string[]) {
  chat.mockImplementation(async (_place, _model, _turns, updates) => {
    for (const text of pieces) updates.onmessage({ type: "text", text });
    return DONE;
  });
}

test("streams a reply and sends it back as history", async () => {
  answerWith("Hel", "lo");
  const conversation = new Conversation();
  await conversation.send(LLM, "Hi", []);
  await conversation.send(LLM, "Again", []);
  expect(chat.mock.lastCall?.[2].map((turn) => turn.text)).toEqual(["Hi", "Hello", "Again"]);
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
  chat.mock.calls[0][3].onmessage({ type: "text", text: "late" });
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

test("an edit replaces its message and all after it, under the system prompt", async () => {
  answerWith("Yes");
  vi.mocked(commands.putMessage).mockResolvedValue(5);
  const conversation = new Conversation();
  await conversation.setSystemPrompt("Be brief");
  await conversation.send(VLM, "One", [image(7)]);
  await conversation.send(VLM, "Two", []);
  await conversation.resend(VLM, conversation.exchanges[0], "Uno");
  expect(vi.mocked(commands.putMessage).mock.lastCall?.[0]).toMatchObject({
    chat: 5,
    position: 0,
    text: "Uno",
    images: [7],
  });
  expect(chat.mock.lastCall?.[2].map((turn) => turn.text)).toEqual(["Be brief", "Uno"]);
});

test("a stop that comes while the message is stored starts no reply", async () => {
  const stored = deferred<number>();
  vi.mocked(commands.putMessage).mockReturnValue(stored.promise);
  const conversation = new Conversation();
  const sent = conversation.send(LLM, "Hi", []);
  await conversation.stop();
  stored.resolve(1);
  await sent;
  expect(chat).not.toHaveBeenCalled();
  expect(conversation.exchanges[0].reply.summary?.finish).toBe("cancelled");
});
