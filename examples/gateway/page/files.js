// The lists of the thread's files and the global ones, a page at a time.

import { call, post } from "./api.js";
import { byId, count, fill, node } from "./dom.js";
import { fileRow, showViewed } from "./file-row.js";
import { liveTree } from "./live.js";
import { action, current, events, loader, refresh, repeat } from "./view.js";

// How many pages of each list the user has asked for.
const pages = new Map();

async function load(url) {
  let page = await call(url);
  const { files, live } = page;
  for (let loaded = 1; page.next && loaded < (pages.get(url) ?? 1); loaded++) {
    page = await call(`${url}?${new URLSearchParams({ after: page.next })}`);
    files.push(...page.files);
  }
  return { url, files, live, hasMore: Boolean(page.next) };
}

function listing({ url, files, hasMore }) {
  const more = () => { pages.set(url, (pages.get(url) ?? 1) + 1); refresh(); };
  return [
    node("ul", { className: "listing" }, ...files.map(({ file_id, logical_path: path, size_bytes: size }) => fileRow({
      path, size, name: path.replace(/^\/[^/]*\//, ""), url: `files/${file_id}`, previewUrl: `files/${file_id}/preview`,
    }))),
    node("p", { className: "quiet" }, hasMore ? `The first ${count(files.length, "file")}. ` : `${count(files.length, "file")}.`,
      hasMore && node("button", { onclick: more }, "Show more")),
  ];
}

const showIn = (id) => (message) => message && fill(byId(id), node("p", { className: "warning" }, message));

const showFiles = loader(async (thread) => {
  const stored = await load(thread.url("/files"));
  thread.isLive = stored.live;
  const parts = stored.live ? await liveTree(thread) : listing(stored);
  return () => {
    byId("make-live").hidden = byId("fork").hidden = stored.live;
    fill(byId("files"), ...parts);
    showViewed();
  };
}, showIn("files"));

const showGlobal = loader(async () => {
  const stored = await load("global/files");
  return () => fill(byId("global-files"), ...listing(stored));
}, showIn("global-files"));

byId("make-live").onclick = action((thread) =>
  confirm("A live thread shows its files as they are written, but cannot be forked or rolled back. Make it live?")
  && post(thread.url("/live")));

events.addEventListener("switch", () => fill(byId("files")));
events.addEventListener("refresh", showFiles);
events.addEventListener("refresh", showGlobal);
repeat(() => current.isLive && showFiles(), () => 500);
