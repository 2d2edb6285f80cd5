const GIGABYTE = 2 ** 30;

export function toGigabytes(bytes: number | null | undefined): string {
  return bytes == null ? "" : String(Number((bytes / GIGABYTE).toFixed(3)));
}

/** An empty field is null. Throws, naming the field, at anything but a plain number. */
export function parseGigabytes(label: string, text: string): number | null {
  const number = text.trim().replace(",", ".");
  if (number === "") return null;
  if (!/^(\d{1,6}\.?\d*|\.\d+)$/.test(number)) {
    throw new Error(`${label}: enter a number of gigabytes, such as 12.`);
  }
  return Math.round(Number(number) * GIGABYTE);
}

/** An empty field is null. Throws, naming the field, at anything but a whole number in range. */
export function parseWhole(
  label: string,
  text: string,
  least: number,
  most: number,
): number | null {
  if (text.trim() === "") return null;
  const number = Number(text);
  if (!/^\d+$/.test(text.trim()) || number < least || number > most) {
    throw new Error(`${label}: enter a whole number from ${least} to ${most}.`);
  }
  return number;
}
