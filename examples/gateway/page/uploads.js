// Uploads files one by one, and reports on each. One that is refused does not stop the rest.

import { maxFileBytes } from "./account.js";
import { call } from "./api.js";
import { byId, count, node } from "./dom.js";
import { current, events, refresh } from "./view.js";

// The latest report of each thread, since an upload goes on while another thread is shown.
const reports = new Map();
let unfinished = 0;
const showReport = () => byId("uploads").replaceChildren(reports.get(current.name) ?? "");

async function upload(thread, isGlobal, file) {
  // A browser does not read a refusal that comes while it is still sending.
  if (file.size > maxFileBytes) throw new Error(`It is larger than the limit of ${count(maxFileBytes, "byte")}.`);
  const folder = isGlobal ? "global/files" : thread.url("/files");
  await call(`${folder}/${encodeURIComponent(file.name)}`, { method: "PUT", body: file });
}

byId("upload").onchange = async ({ target }) => {
  const thread = current, isGlobal = byId("upload-to").value === "/__global__", files = [...target.files];
  const lines = files.map((file) => node("li", {}, `${file.name}: waiting…`));
  const total = node("p", {}, `Uploading ${count(files.length, "file")}…`);
  target.value = "";
  reports.set(thread.name, node("div", {}, total, node("ul", { className: "listing" }, ...lines)));
  showReport();
  let stored = 0;
  unfinished++;
  for (const [index, file] of files.entries()) {
    try {
      await upload(thread, isGlobal, file);
      lines[index].textContent = `${file.name}: stored.`;
      stored++;
    } catch (error) {
      Object.assign(lines[index], { className: "warning", textContent: `${file.name}: not stored. ${error.message}` });
    }
  }
  unfinished--;
  total.textContent = `Stored ${stored} of ${count(files.length, "file")}.`;
  refresh();
};

events.addEventListener("switch", showReport);
addEventListener("beforeunload", (event) => { if (unfinished) event.preventDefault(); });
