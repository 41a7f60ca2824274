// Usage over time, and the records that the Gateway has not settled.

import { read } from "./api.js";
import { barChart } from "./chart.js";
import { badge, code, fault, h, hint, table, unbroken } from "./dom.js";
import { duration, moment, number } from "./format.js";

// A group's key is the first `keyLength` characters of an ISO time.
const RANGES = {
  hour: { count: 24, milliseconds: 3_600_000, keyLength: 13, label: (time) => time.slice(11, 16) },
  day: { count: 30, milliseconds: 86_400_000, keyLength: 10, label: (time) => time.slice(5, 10) },
};

export async function usage(panel) {
  const { range, measure } = panel.filters;
  const { count, milliseconds, keyLength, label } = RANGES[range];
  const first = Math.floor(Date.now() / milliseconds) - count + 1;
  const times = Array.from({ length: count }, (_, index) => new Date((first + index) * milliseconds).toISOString());
  const { groups } = await read("usage-summary", { group_by: range, from: times[0] });
  const values = new Map(groups.map((group) => [group.key, group[measure]]));
  const bars = times.map((time) => ({ label: label(time), value: values.get(time.slice(0, keyLength)) ?? 0 }));
  const total = (name) => number(groups.reduce((sum, group) => sum + group[name], 0));
  const totals = `Billed minutes: ${total("billed_minutes")}. Runs: ${total("runs")}. Failures: ${total("failures")}.`;
  return [barChart(bars, totals), h("p", { class: "hint" }, totals, " A run counts when it ends. Times are UTC.")];
}

export async function unsettled(panel) {
  const [page, { pending_usage: count }] = await Promise.all([
    read("pending-usage", { limit: 5, after_id: panel.cursor }, { method: "POST" }),
    read("storage-stats"),
  ]);
  const columns = {
    Environment: (each) => [code(each.environment_id), hint(each.resource_class)],
    "User and thread": (each) => [each.user_id, hint(each.thread_id)],
    "Ended, UTC": (each) => unbroken(moment(each.usage_end_at)),
    Time: (each) => [duration(each.runtime_seconds), each.usage_estimated && hint("estimated")],
    Results: (each) => [
      each.artifacts_lost && badge("bad", "lost"),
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
