import type { Code } from "./bindings";

export type Failure = { code: Code | "unexpected"; message: string };

/** Tauri's words, with its JSON parser's, for arguments that it could not read. */
const UNREAD_ARGUMENTS = /^invalid args `|^[^.]* at line \d+ column \d+$/;

/** Commands throw a Failure, but Tauri itself throws strings and the webview throws Errors. */
export function toFailure(thrown: unknown): Failure {
  if (typeof thrown === "string" && UNREAD_ARGUMENTS.test(thrown)) {
    const message =
      "Something that you entered is out of range, or has a character that is not valid.";
    return { code: "unexpected", message };
  }
  const { code, message } = Object(thrown) as Record<string, unknown>;
  return {
    code: typeof code === "string" ? (code as Code) : "unexpected",
    message: typeof message === "string" ? message : String(thrown),
  };
}
