import type { Turn } from "../bindings";

type Said = {
  text: string;
  images: { id: number }[];
  imagesWithheld: boolean;
  reply: { text: string };
};

/**
 * The transcript as the model receives it. A message that got no reply is joined to the next,
 * because many chat templates insist that the roles alternate.
 */
export function toTurns(exchanges: Said[], systemPrompt = ""): Turn[] {
  const turns: Turn[] = systemPrompt ? [{ role: "system", text: systemPrompt, images: [] }] : [];
  for (const { text, images, imagesWithheld, reply } of exchanges) {
    const ids = imagesWithheld ? [] : images.map((image) => image.id);
    const previous = turns.at(-1);
    if (previous?.role === "user") {
      previous.text = [previous.text, text].filter(Boolean).join("\n\n");
      previous.images.push(...ids);
    } else {
      turns.push({ role: "user", text, images: ids });
    }
    if (reply.text) turns.push({ role: "assistant", text: reply.text, images: [] });
  }
  return turns;
}
