import { formatBytes } from "../format";

const LARGEST_IMAGE_BYTES = 50 * 1024 * 1024;

/** Starts reading before it returns: a dropped file may be gone soon after the drop. */
export function readAsBase64(file: File): Promise<string> {
  return new Promise((resolve, reject) => {
    if (file.size > LARGEST_IMAGE_BYTES) {
      reject(new Error(`${file.name} is larger than ${formatBytes(LARGEST_IMAGE_BYTES)}.`));
      return;
    }
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
