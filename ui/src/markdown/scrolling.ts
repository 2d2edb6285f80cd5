let observer: ResizeObserver | undefined;

function update(entries: ResizeObserverEntry[]) {
  const boxes = entries.map(({ target }) => target.closest(".sideways"));
  // All are measured before any is changed, which would make the next measurement lay out again.
  const wide = boxes.map((box) => box && box.scrollWidth > box.clientWidth);
  boxes.forEach((box, index) => {
    if (wide[index]) box?.setAttribute("tabindex", "0");
    else box?.removeAttribute("tabindex");
  });
}

/** WebKit scrolls by keyboard only what has the focus. A box that fits is no stop for Tab. */
export function focusableIfWide(box: Element): () => void {
  const shared = (observer ??= new ResizeObserver(update));
  const watched = [box, ...box.children];
  for (const element of watched) shared.observe(element);
  return () => watched.forEach((element) => shared.unobserve(element));
}
