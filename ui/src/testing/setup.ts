import fc from "fast-check";
import { vi } from "vitest";

// A fixed seed makes a failure repeat on every machine.
fc.configureGlobal({ seed: 1024, numRuns: 300 });

vi.mock("../bindings");
vi.mock("@tauri-apps/api/core", () => ({
  Channel: class {
    onmessage: unknown;
  },
}));
