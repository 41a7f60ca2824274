// Signs in, follows the address, and keeps the panels fresh while the tab is in view.

import { read, session } from "./api.js";
import { backends, pools } from "./capacity.js";
import { audit, supervision } from "./daemon.js";
import { environments, stuck } from "./environments.js";
import { environment } from "./environment.js";
import { applyFilters } from "./filters.js";
import { addressedEnvironment, addressedFilters } from "./links.js";
import { images } from "./images.js";
import { actions } from "./actions.js";
import { Panel } from "./panel.js";
import { readiness } from "./readiness.js";
import { snapshots } from "./snapshots.js";
import { unsettled, usage, users } from "./usage.js";

const signIn = document.getElementById("sign-in");
const signOut = document.getElementById("sign-out");
const token = document.getElementById("token");

const panels = [
  new Panel("readiness", readiness),
  new Panel("usage", usage, 15),
  new Panel("stuck", stuck),
  new Panel("environments", environments),
  new Panel("users", users, 15),
  new Panel("snapshots", snapshots),
  new Panel("backends", backends),
  new Panel("pools", pools),
  new Panel("images", images),
  new Panel("unsettled", unsettled, 15),
  new Panel("supervision", supervision),
  new Panel("audit", audit),
];
const page = new Panel("environment", environment);
const title = document.title;

function show() {
  const [isIn, id] = [session.token() != null, addressedEnvironment()];
  signIn.hidden = isIn;
  signOut.hidden = !isIn;
  document.getElementById("overview").hidden = !isIn || id != null;
  document.getElementById("environment").hidden = !isIn || id == null;
  if (!isIn) token.focus();
  const shown = !isIn || document.hidden ? [] : id ? [page] : panels;
  for (const panel of [page, ...panels]) shown.includes(panel) ? panel.refresh() : panel.stop();
}

function followAddress() {
  const [id, filters] = [addressedEnvironment(), addressedFilters()];
  const heading = document.querySelector(id ? "#environment h2" : "#environments h2");
  document.title = id ? `${id} · ${title}` : title;
  page.clear();
  if (id) heading.textContent = id;
  if (filters) applyFilters(filters);
  show();
  // The keyboard goes on from what the link led to.
  if (id || filters) heading.focus();
  if (filters) heading.scrollIntoView();
}

function refuse(reason) {
  session.end();
  signIn.querySelector(".fault").textContent = reason;
  show();
}

signIn.addEventListener("submit", async (event) => {
  event.preventDefault();
  session.begin(token.value.trim());
  try {
    await read("stats");
    signIn.reset();
    show();
    document.querySelector("main:not([hidden]) h2").focus();
  } catch (error) {
    if (session.token() != null) refuse(error.message);
  }
});
signOut.addEventListener("click", () => {
  session.end();
  location.reload();
});
session.addEventListener("refused", () => refuse("The service does not take that token."));
actions.addEventListener("ended", show);
document.addEventListener("visibilitychange", show);
addEventListener("hashchange", followAddress);
followAddress();
