import { commands } from "../bindings";
import { formatBytes } from "../format";

const LARGEST_IMAGE_BYTES = 50 * 1024 * 1024;
const LARGEST_FILE_BYTES = 4 * 1024 ** 3;
const PIECE_BYTES = 4 * 1024 * 1024;

function refuseOver(file: File, bytes: number): void {
  if (file.size > bytes) throw new Error(`${file.name} is larger than ${formatBytes(bytes)}.`);
}

function encode(bytes: Blob, name: string): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(",").at(-1) ?? "");
    reader.onerror = () => reject(new Error(`${name} could not be read.`));
    reader.readAsDataURL(bytes);
  });
}

/** Starts reading before it returns: a dropped screenshot may be gone soon after the drop. */
export async function readAsBase64(image: File): Promise<string> {
  refuseOver(image, LARGEST_IMAGE_BYTES);
  return encode(image, image.name);
}

/** Hands the file to the back end in pieces, and gives the number that it has there. */
export async function upload(file: File): Promise<number> {
  refuseOver(file, LARGEST_FILE_BYTES);
  if (file.size === 0) throw new Error(`${file.name} is empty, or is a folder.`);
  const piece = (start: number) => encode(file.slice(start, start + PIECE_BYTES), file.name);
  let number = await commands.uploadPiece(null, await piece(0));
  for (let start = PIECE_BYTES; start < file.size; start += PIECE_BYTES)
    number = await commands.uploadPiece(number, await piece(start));
  return number;
}
