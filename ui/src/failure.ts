import type { Code } from "./bindings";

export type Failure = { code: Code | "unexpected"; message: string };

/** Commands throw a Failure, but Tauri itself throws strings and the webview throws Errors. */
export function toFailure(thrown: unknown): Failure {
  const { code, message } = Object(thrown) as Record<string, unknown>;
  return {
    code: typeof code === "string" ? (code as Code) : "unexpected",
    message: typeof message === "string" ? message : String(thrown),
  };
}
