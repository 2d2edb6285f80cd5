// The content security policy lets no font be fetched, so KaTeX's come as bytes in this script.
const FILES = import.meta.glob<string>("/node_modules/katex/dist/fonts/*.woff2", {
  query: "?inline",
  import: "default",
  eager: true,
});

export async function addFonts(): Promise<void> {
  const faces = Object.entries(FILES).map(([path, dataUrl]) => {
    const [, family = "", variant = ""] = /(\w+)-(\w+)\.woff2$/.exec(path) ?? [];
    const binary = atob(dataUrl.slice(dataUrl.indexOf(",") + 1));
    const bytes = Uint8Array.from(binary, (char) => char.charCodeAt(0));
    return new FontFace(family, bytes, {
      weight: variant.includes("Bold") ? "bold" : "normal",
      style: variant.includes("Italic") ? "italic" : "normal",
    });
  });
  for (const face of faces) document.fonts.add(face);
  await Promise.allSettled(faces.map((face) => face.load()));
}
