/** The first of the pages, each a number and its tokens, that fit in `room`, as in `1-5, 8`. */
export function pagesWithin(pages: [number, number][], room: number): string | null {
  const runs: [number, number][] = [];
  let left = room;
  for (const [number, tokens] of pages) {
    left -= tokens;
    if (left < 0) break;
    const last = runs.at(-1);
    if (last?.[1] === number - 1) last[1] = number;
    else runs.push([number, number]);
  }
  const written = runs.map(([first, last]) => (first === last ? first : `${first}-${last}`));
  return written.join(", ") || null;
}

export function namePages(ranges: string): string {
  return `${/[-,]/.test(ranges) ? "Pages" : "Page"} ${ranges}`;
}
