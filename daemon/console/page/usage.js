// Usage over time and by user, and the records that the Gateway has not settled.

import { read } from "./api.js";
import { barChart } from "./chart.js";
import { fault, h, hint, table, unbroken } from "./dom.js";
import { duration, moment, number } from "./format.js";
import { environmentLink, listLink } from "./links.js";
import { billed, resultsBadge } from "./outcomes.js";

// A group's key is the first `keyLength` characters of an ISO time.
const RANGES = {
  hour: { count: 24, milliseconds: 3_600_000, keyLength: 13, label: (time) => time.slice(11, 16) },
  day: { count: 30, milliseconds: 86_400_000, keyLength: 10, label: (time) => time.slice(5, 10) },
};

/** When each of the range's hours or days begins. */
function timesOf(range) {
  const { count, milliseconds } = RANGES[range];
  const first = Math.floor(Date.now() / milliseconds) - count + 1;
  return Array.from({ length: count }, (_, index) => new Date((first + index) * milliseconds).toISOString());
}

export async function usage(panel) {
  const { range, measure } = panel.filters;
  const [{ keyLength, label }, times] = [RANGES[range], timesOf(range)];
  const { groups } = await read("usage-summary", { group_by: range, from: times[0] });
  const values = new Map(groups.map((group) => [group.key, group[measure]]));
  const bars = times.map((time) => ({ label: label(time), value: values.get(time.slice(0, keyLength)) ?? 0 }));
  const total = (name) => number(groups.reduce((sum, group) => sum + group[name], 0));
  const link = (only, text, name) => [listLink({ only, finished_after: times[0] }, `${text}: ${total(name)}`), ". "];
  const totals = h("span", {}, link("billed", "Billed minutes", "billed_minutes"), link("billed", "Runs", "runs"), link("failed", "Failures", "failures"));
  const meaning = "A run counts when it ends. A failure did not start, lost its sandbox, or lost results that its owner had not given up. Times are UTC.";
  return [barChart(bars, totals.textContent), h("p", {}, totals), h("p", { class: "hint" }, meaning)];
}

export async function users(panel) {
  const { user_id, range } = panel.filters;
  const from = range in RANGES ? timesOf(range)[0] : null;
  const page = await read("usage-summary", { user_id, from, limit: 10, after_key: panel.cursor });
  const link = (only, name) => (each) => listLink({ only, user_id: each.key, finished_after: from }, number(each[name]));
  const columns = {
    User: (each) => h("bdi", {}, each.key),
    "Billed minutes": link("billed", "billed_minutes"),
    Runs: link("billed", "runs"),
    Failures: link("failed", "failures"),
    Time: (each) => duration(each.runtime_seconds),
  };
  return [table(page.groups, "key", columns, "No run has ended in this period."), panel.pager(page.groups, page.next_after_key)];
}

export async function unsettled(panel) {
  const [page, { pending_usage: count }] = await Promise.all([
    read("pending-usage", { limit: 5, after_id: panel.cursor }, { method: "POST" }),
    read("storage-stats"),
  ]);
  const columns = {
    Environment: (each) => [environmentLink(each.environment_id), hint(each.resource_class)],
    "User and thread": (each) => [each.user_id, hint(each.thread_id)],
    "Ended, UTC": (each) => unbroken(moment(each.usage_end_at)),
    Time: (each) => [duration(each.runtime_seconds), hint(billed(each.billed_minutes)), each.usage_estimated && hint("estimated")],
    Results: (each) => [
      resultsBadge(each.artifacts_lost ? "lost" : each.artifacts_partial && "partial"),
      `${number(each.artifacts.length)} stored`,
      hint(each.artifacts_registered ? "registered" : "not registered"),
      fault(each.artifact_registration_error),
    ],
  };
  return [
    count > 0 && h("p", { class: "hint" }, `Waiting for the Gateway: ${number(count)}, the oldest first.`),
    table(page.records, "id", columns, "Nothing waits to be settled."),
    panel.pager(page.records, page.next_after_id),
  ];
}
