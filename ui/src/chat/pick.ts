import type { ModelInfo } from "../bindings";
import { canChat, isInMemory, isUsable, readiest } from "../models/status";

/** Which model the chat should use once the list has changed from `before` to `now`. */
export function pickModel(
  pickedId: string | null,
  before: ModelInfo[],
  all: ModelInfo[],
): string | null {
  const now = all.filter(canChat);
  const picked = now.find((model) => model.id === pickedId);
  if (!picked) return (readiest(now) ?? now[0])?.id ?? null;
  if (isInMemory(picked)) return picked.id;

  // Only a change counts: the user may have picked an unloaded model over a loaded one.
  const was = (id: string) => before.find((model) => model.id === id);
  const wasOn = (id: string) => before.some((model) => model.id === id && isInMemory(model));
  const hasComeOn = ({ id, state }: ModelInfo) =>
    wasOn(picked.id) ? state !== was(id)?.state : !wasOn(id);
  const switchedOn = now.filter(isInMemory).find(hasComeOn);
  if (switchedOn) return switchedOn.id;

  const wasPickedForLackOfBetter = !isUsable(picked) && !before.some(isUsable);
  return ((wasPickedForLackOfBetter && readiest(now)) || picked).id;
}
