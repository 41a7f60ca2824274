// Keeps the filters of the list of environments and the page's address alike.

import { moment } from "./format.js";
import { listAddress } from "./links.js";

const form = document.querySelector("#environments form");
const narrowed = document.getElementById("narrowed");
const { search, view } = form.elements;
// Only a link sets these.
const HIDDEN = {
  user_id: (text) => `of ${text}`,
  backend_id: (text) => `on ${text}`,
  pool_key: () => "of one pool",
  finished_after: (text) => `ended since ${Number.isNaN(Date.parse(text)) ? text : moment(text)}`,
};

/** The form's `view` is one choice, and the API has three fields for it. */
export function apiFilters({ view, ...others }) {
  const field = view === "live" ? { live: true } : view === view.toUpperCase() ? { state: view } : { only: view };
  return { ...others, ...field };
}

/** Fills the form from an address, as if that had been typed. */
export function applyFilters(filters) {
  for (const field of form.elements) if (field.tagName === "INPUT") field.value = filters[field.name] ?? "";
  view.value = filters.state ?? filters.only ?? (filters.live ? "live" : "users");
  if (!view.value) view.value = "users";
  form.dispatchEvent(new Event("input", { bubbles: true }));
}

form.addEventListener("input", (event) => {
  // Whoever searches is often looking for a job that has ended.
  if (event.target === search && view.value === "live") view.value = "users";
  const filters = Object.fromEntries(new FormData(form));
  const conditions = Object.keys(HIDDEN).filter((name) => filters[name]);
  narrowed.hidden = !conditions.length;
  narrowed.textContent = `Only ${conditions.map((name) => HIDDEN[name](filters[name])).join(", ")} ✕`;
  history.replaceState(null, "", listAddress(apiFilters(filters)));
});

narrowed.addEventListener("click", () => {
  for (const name of Object.keys(HIDDEN)) form.elements[name].value = "";
  form.dispatchEvent(new Event("input", { bubbles: true }));
  search.focus();
});
