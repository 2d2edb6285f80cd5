import { svelte } from "@sveltejs/vite-plugin-svelte";
import { defineConfig } from "vitest/config";

export default defineConfig({
  plugins: [svelte()],
  build: { target: "safari17" },
  server: { port: 1420, strictPort: true },
  test: { setupFiles: ["src/testing/setup.ts"], mockReset: true },
});
