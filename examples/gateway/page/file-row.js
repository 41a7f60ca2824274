// One file in a list, and the viewer that its name opens.

import { call, remove } from "./api.js";
import { byId, count, fill, node } from "./dom.js";
import { action, events, loader } from "./view.js";

const IMAGE = /\.(png|jpe?g|gif|svg)$/i;
let viewed = null;

// `url` downloads or deletes the file, and `previewUrl` gives its beginning as text.
export function fileRow(file) {
  const { name, path, size, url } = file;
  if (viewed?.path === path) viewed = file;
  const view = async () => {
    viewed = file;
    await showViewed();
    byId("viewer").scrollIntoView({ block: "nearest" });
  };
  return node("li", { className: "file" },
    node("button", { className: "link", ariaLabel: `View ${path}`, onclick: view }, name),
    node("span", { className: "quiet" }, count(size, "byte")),
    node("a", { href: url, ariaLabel: `Download ${path}` }, "Download"),
    node("button", {
      className: "link", ariaLabel: `Delete ${path}`, onclick: action(() => confirm(`Delete ${path}?`) && remove(url)),
    }, "Delete"));
}

export const showViewed = loader(async () => {
  if (!viewed) return () => fill(byId("viewer"));
  const { path, url, previewUrl } = viewed;
  const { content, truncated, modified_at } = await call(previewUrl);
  // A live file keeps its URL when it changes.
  const src = modified_at ? `${url}&${new URLSearchParams({ modified_at })}` : url;
  const body = IMAGE.test(path) ? node("img", { src, alt: path })
    : content === null ? node("p", {}, "This file is not text.") : node("pre", { tabIndex: 0 }, content);
  return () => fill(byId("viewer"), node("h3", {}, path), body,
    truncated && body.matches("pre") && node("p", { className: "warning" }, "This is only its beginning. Download it for the rest."));
}, (message) => message && fill(byId("viewer"), node("p", { className: "quiet" }, `${viewed.path}: ${message}`)));

events.addEventListener("switch", () => fill(byId("viewer"), viewed = null));
