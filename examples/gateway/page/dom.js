// Elements are built from nodes and strings, never from markup, so users' text stays text.

export const byId = (id) => document.getElementById(id);

// A child that is false, null or undefined is left out.
export function node(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// Replaces the children if they differ. The focus and the scroll position stay where they were.
export function fill(parent, ...children) {
  const next = parent.cloneNode();
  next.append(...children.filter(Boolean));
  if (next.isEqualNode(parent)) return;
  const focused = parent.contains(document.activeElement) && labelOf(document.activeElement);
  const scrolled = parent.firstElementChild?.scrollTop;
  parent.replaceChildren(...next.childNodes);
  if (scrolled && parent.firstElementChild) parent.firstElementChild.scrollTop = scrolled;
  if (focused) [...parent.querySelectorAll("a, button")]
    .find((each) => labelOf(each) === focused)?.focus({ preventScroll: true });
}

const labelOf = (element) => element.ariaLabel ?? element.textContent;

export const errorLine = () => node("p", { className: "error", role: "alert" });
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
