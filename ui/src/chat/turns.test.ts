import fc from "fast-check";
import { expect, test } from "vitest";
import { toTurns } from "./turns";

const text = fc.oneof(fc.constant(""), fc.stringMatching(/^[a-z<> ]+$/));
const transcripts = fc.array(
  fc.record({
    text,
    images: fc.array(fc.record({ id: fc.nat() }), { maxLength: 3 }),
    imagesWithheld: fc.boolean(),
    reply: fc.record({ text }),
  }),
);

test("roles alternate, starting with the user", () => {
  fc.assert(
    fc.property(transcripts, (exchanges) => {
      const roles = toTurns(exchanges).map((turn) => turn.role);
      expect(roles).toEqual(roles.map((_, index) => (index % 2 ? "assistant" : "user")));
    }),
  );
});

test("all text, and every image not withheld, is sent in order", () => {
  fc.assert(
    fc.property(transcripts, (exchanges) => {
      const turns = toTurns(exchanges);
      const shown = exchanges.flatMap((exchange) =>
        exchange.imagesWithheld ? [] : exchange.images,
      );
      expect(turns.flatMap((turn) => turn.images)).toEqual(shown.map((image) => image.id));
      expect(turns.map((turn) => turn.text.replaceAll("\n", "")).join("")).toBe(
        exchanges.map((exchange) => exchange.text + exchange.reply.text).join(""),
      );
    }),
  );
});
