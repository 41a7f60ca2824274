// Turns whose results could not be stored, with a control for each way to finish one.

import { call, post } from "./api.js";
import { byId, errorLine, fill, node } from "./dom.js";
import { action, events, loader } from "./view.js";

function choices(url, reason) {
  const paths = node("textarea", { rows: 2, placeholder: "/workspace/report.md" });
  const named = () => paths.value.split("\n").map((line) => line.trim()).filter(Boolean)
    .map((path) => path.startsWith("/") ? path : `/workspace/${path}`);
  const button = (label, work) => node("button", { onclick: action(work) }, label);
  return node("div", { className: "warning", role: "group", ariaLabel: "Results that are waiting" },
    node("h3", {}, "A turn's results are waiting"),
    node("p", {}, reason),
    node("label", {}, "Paths to store, one on each line", paths),
    node("div", { className: "row" },
      button("Store only these paths", () => post(url, { output_paths: named() })),
      button("Store what fits", () => post(url, { allow_partial: true })),
      button("Try again", () => post(url)),
      button("Discard them", () => confirm("Discard what this turn has not stored?") && post(url, { persist_outputs: false })),
      errorLine()));
}

// Drawn again only if the list has changed, so that typed paths and errors stay.
let shown = "";

const showKept = loader(async (thread) => {
  const { kept } = await call(thread.url("/kept"));
  return () => {
    if (shown === (shown = kept.map((each) => each.environment_id).join())) return;
    byId("kept").replaceChildren(...kept.map((each) =>
      choices(thread.url(`/kept/${each.environment_id}`), each.reason)));
  };
});

events.addEventListener("switch", () => fill(byId("kept"), shown = ""));
events.addEventListener("refresh", showKept);
