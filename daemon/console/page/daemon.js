// The supervision tree and the audit log.

import { read } from "./api.js";
import { badge, code, fault, h, hint, table, unbroken } from "./dom.js";
import { moment, number } from "./format.js";
import { environmentLink } from "./links.js";

export async function supervision() {
  const { children } = await read("supervision");
  const branch = (parent) => {
    const below = children.filter((child) => child.parent === parent);
    return below.length > 0 && h("ul", { class: "tree" }, below.map(node));
  };
  const node = (child) =>
    h(
      "li",
      { "data-key": child.name },
      h(
        "div",
        {},
        h("span", {}, child.name, child.parent && ` × ${child.running + child.restarting}`),
        child.restarting > 0 && badge("bad", "restarting"),
        !child.parent && child.running + child.restarting === 0 && badge("plain", "ended"),
        badge(child.restarts ? "warn" : "plain", `restarts: ${number(child.restarts)}`),
      ),
      fault(child.last_error),
      branch(child.name),
    );
  return branch(null);
}

export async function audit(panel) {
  const { filters } = panel;
  const page = await read("audit-log", { ...filters, settlements: filters.operation ? true : filters.settlements, limit: 8, before_id: panel.cursor });
  const columns = {
    "Time, UTC": (each) => unbroken(moment(each.created_at)),
    Operation: (each) => [unbroken(each.operation), hint(`by ${each.actor}`), each.status !== "success" && badge("bad", each.status)],
    Target: (each) => each.target_id && (each.target_type === "environment" ? environmentLink : code)(each.target_id),
    Details: (each) => hint(Object.entries(each.payload).filter(([, value]) => value != null).map(detail).join(", ")),
  };
  return [table(page.entries, "id", columns, "No entries."), panel.pager(page.entries, page.next_before_id)];
}

function detail([name, value]) {
  const text = JSON.stringify(value);
  return `${name}: ${text.length > 160 ? `${text.slice(0, 160)}…` : text}`;
}
