import { expect, test } from "vitest";
import { readAsBase64 } from "./files";

test("a file over the limit is refused without being read", async () => {
  const huge = { name: "scan.tiff", size: 50 * 1024 * 1024 + 1 } as File;
  await expect(readAsBase64(huge)).rejects.toThrow("scan.tiff is larger than 50 MB.");
});
