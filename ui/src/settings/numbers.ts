const GIGABYTE = 2 ** 30;
const MOST_GIGABYTES = 999_999;

/** The exponent is for very small numbers, which JavaScript writes as 1e-7. */
const DECIMAL = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e-\d+)?$/i;
/** Its thousands may be marked off, as the window itself shows them. */
const WHOLE = /^(\d+|[1-9]\d{0,2}(,\d{3})+)$/;

/** Reads every number field, so that all take the same forms. Null if the text is no such number. */
export function parseNumber(text: string, type: "whole" | "decimal"): number | null {
  const written = text.trim();
  if (!(type === "whole" ? WHOLE : DECIMAL).test(written)) return null;
  const number = Number(written.replaceAll(",", type === "whole" ? "" : "."));
  // JSON carries Infinity as null, which would silently mean "not set".
  return Number.isFinite(number) ? number : null;
}

export function toGigabytes(bytes: number | null | undefined): string {
  return bytes == null ? "" : String(Number((bytes / GIGABYTE).toFixed(3)));
}

/** An empty field is null. Throws, naming the field, at anything but a plain number. */
export function parseGigabytes(label: string, text: string): number | null {
  if (text.trim() === "") return null;
  const number = parseNumber(text, "decimal");
  if (number === null || number < 0 || number > MOST_GIGABYTES) {
    throw new Error(`${label}: enter a number of gigabytes, such as 12.`);
  }
  return Math.round(number * GIGABYTE);
}

/** An empty field is null. Throws, naming the field, at anything but a whole number in range. */
export function parseWhole(
  label: string,
  text: string,
  least: number,
  most: number,
): number | null {
  if (text.trim() === "") return null;
  const number = parseNumber(text, "whole");
  if (number === null || number < least || number > most) {
    throw new Error(`${label}: enter a whole number from ${least} to ${most}.`);
  }
  return number;
}
