// The console's addresses. They are fragments, so they work under any prefix and can be bookmarked.

import { code, h } from "./dom.js";

const PAGE = "#/environments/";
const LIST = "#/environments?";

export const environmentLink = (id) => h("a", { href: PAGE + encodeURIComponent(id) }, code(id));

export function listAddress(filters) {
  return LIST + new URLSearchParams(Object.entries(filters).filter(([, value]) => value));
}

/** A count that leads to the environments that it counts. `filters` are the admin route's. */
export const listLink = (filters, ...text) => h("a", { href: listAddress(filters) }, text);

/** The id in the address, if that is an environment's page. */
export function addressedEnvironment() {
  if (!location.hash.startsWith(PAGE)) return null;
  const id = location.hash.slice(PAGE.length);
  return new URLSearchParams(`id=${id}`).get("id").trim() || null;
}

/** The filters in the address, if that is a list's. */
export function addressedFilters() {
  return location.hash.startsWith(LIST) ? Object.fromEntries(new URLSearchParams(location.hash.slice(LIST.length))) : null;
}
