// Builds elements. Strings only ever become text nodes or attribute values, never markup.

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, { onclick, ...attributes }, children) {
  element.onclick = onclick ?? null;
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Makes `shown` like `wanted` in place, so that a refresh keeps the focus and the selection. */
export function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName || keyOf(shown) !== keyOf(wanted)) {
    shown.replaceWith(wanted);
  } else if (shown instanceof Text) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
  } else {
    shown.onclick = wanted.onclick;
    for (const name of shown.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) shown.setAttribute(name, value);
    const [olds, news] = [[...shown.childNodes], [...wanted.childNodes]];
    news.forEach((child, index) => (olds[index] ? patch(olds[index], child) : shown.append(child)));
    olds.slice(news.length).forEach((child) => child.remove());
  }
}

// A button whose row or meaning has changed is a new one, and does not inherit a press.
function keyOf(node) {
  return node.nodeName === "BUTTON" ? node.textContent : node.dataset?.key;
}

export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const hint = (...text) => h("span", { class: "hint" }, text);
export const fault = (text) => text && h("span", { class: "fault" }, text);
export const unbroken = (...text) => h("span", { class: "unbroken" }, text);
export const code = (text) => h("code", {}, text);
export const entry = (name, ...value) => [h("dt", {}, name), h("dd", {}, value)];
export const button = (text, onclick, attributes = {}) => h("button", { onclick, ...attributes }, text);

/** `columns` maps each heading to the function that makes its cell from a row. */
export function table(rows, key, columns, whenEmpty) {
  if (!rows.length) return h("p", { class: "empty" }, whenEmpty);
  const line = (row) =>
    h(
      "tr",
      { "data-key": row[key] },
      Object.entries(columns).map(([heading, cell]) => h("td", { "data-heading": heading }, h("div", {}, cell(row)))),
    );
  const headings = Object.keys(columns).map((heading) => h("th", { scope: "col" }, heading));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows.map(line)));
}
