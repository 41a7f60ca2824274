// The tree of a live thread's files.

import { call } from "./api.js";
import { node } from "./dom.js";
import { fileRow } from "./file-row.js";
import { events, refresh } from "./view.js";

// The folders that the user has opened, and how many pages of each they have asked for.
const opened = new Set(), pages = new Map();

export const liveTree = async (thread) => [
  node("ul", { className: "listing" }, ...await rowsOf(thread, "/workspace")),
  node("p", { className: "quiet" }, "This thread is live. Its turns do not get /__global__."),
];

async function rowsOf(thread, folder) {
  const url = (what, query) => thread.url(`/live/${what}?${new URLSearchParams(query)}`);
  const entries = [], wanted = pages.get(folder) ?? 1;
  let page = { truncated: true };
  for (let loaded = 0; page.truncated && loaded < wanted; loaded++) {
    page = await call(url("folder", { path: folder, after: entries.at(-1)?.name ?? "" }));
    entries.push(...page.entries);
  }
  const rows = await Promise.all(entries.map(async ({ name, path, type, size }) => {
    if (type === "file") return fileRow({ name, path, size, url: url("file", { path }), previewUrl: url("preview", { path }) });
    if (type !== "directory") return node("li", {}, `${name} (${type})`);
    const isOpen = opened.has(path);
    const onclick = () => { opened.delete(path) || opened.add(path); refresh(); };
    // A folder may vanish between two calls. The next round shows that.
    const inside = isOpen ? await rowsOf(thread, path).catch((error) => [node("li", {}, error.message)]) : [];
    return node("li", {},
      node("button", { className: "link", ariaLabel: path, ariaExpanded: isOpen, onclick }, `${isOpen ? "▾" : "▸"} ${name}/`),
      node("ul", {}, ...inside));
  }));
  const more = () => { pages.set(folder, wanted + 1); refresh(); };
  return [...rows, page.truncated && node("li", {}, node("button", { onclick: more }, "Show more"))];
}

events.addEventListener("switch", () => { opened.clear(); pages.clear(); });
