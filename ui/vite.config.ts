import { svelte } from "@sveltejs/vite-plugin-svelte";
import { defineConfig } from "vitest/config";

export default defineConfig({
  plugins: [svelte()],
  css: {
    postcss: {
      // The content security policy would block KaTeX's font files; markdown/fonts.ts adds them.
      plugins: [
        {
          postcssPlugin: "no-font-files",
          Once: (root) => root.walkAtRules("font-face", (rule) => void rule.remove()),
        },
      ],
    },
  },
  build: { target: "safari17" },
  server: { port: 1420, strictPort: true },
  test: { setupFiles: ["src/testing/setup.ts"], mockReset: true },
});
