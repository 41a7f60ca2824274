// The lists of environments.

import { read } from "./api.js";
import { button, fault, h, hint, table, unbroken } from "./dom.js";
import { apiFilters } from "./filters.js";
import { count, duration, moment } from "./format.js";
import { gauges, measureAll } from "./gauges.js";
import { environmentLink } from "./links.js";
import { billed, commandBadge, commandText, resultsBadge, settlement, stateOf } from "./outcomes.js";
import { pause, resume } from "./snapshots.js";
import { forceDestroy, retry } from "./stop.js";

const PAGE_SIZE = 15;
const UNPLANNED = { upload: "next when the store recovers", limit: "awaits an operator", set_aside: "awaits an operator" };

const IDENTITY = {
  Environment: (each) => [
    environmentLink(each.environment_id),
    hint(unbroken(moment(each.created_at)), `, ${each.resource_class} on ${each.backend_id}`, each.workdir_id && ", with a workdir"),
  ],
  "User and thread": (each) => [each.user_id ?? "warm sandbox", hint(each.thread_id)],
};

export const actionsFor = (each) => [
  each.state === "RUNNING" && button("Pause…", () => pause(each)),
  each.state === "PAUSED" && button("Resume…", () => resume(each)),
  each.state === "STOPPING_FAILED" && button("Retry…", () => retry(each)),
  each.user_id != null && !each.finished_at && button("Force-destroy…", () => forceDestroy(each), { class: "risky" }),
];

export const pauseFacts = (each) =>
  each.state === "PAUSED" && [
    hint(each.is_on_disk ? "on disk" : each.processes_kept ? "frozen" : "moving to disk"),
    hint(`expires ${moment(each.pause_expires_at)}`),
  ];

export async function stuck(panel) {
  const page = await read("environments", { state: "STOPPING_FAILED", limit: PAGE_SIZE, before_id: panel.cursor });
  const columns = {
    ...IDENTITY,
    Cause: (each) => fault(each.artifact_upload_error ?? each.error),
    Attempts: (each) => [
      each.artifact_retry_count,
      hint(each.next_retry_at ? `next at ${moment(each.next_retry_at)}` : UNPLANNED[each.stop_failure]),
    ],
    "": actionsFor,
  };
  const whenEmpty = "None. No results wait to be stored.";
  return [table(page.environments, "environment_id", columns, whenEmpty), panel.pager(page.environments, page.next_before_id)];
}

export async function environments(panel) {
  const filters = apiFilters(panel.filters);
  const page = await read("environments", { ...filters, summaries: true, limit: PAGE_SIZE, before_id: panel.cursor });
  const uses = await measureAll(page.environments.filter((each) => each.state === "RUNNING").map((each) => each.environment_id));
  const use = ({ environment_id: id, state }) =>
    uses.get(id)
      ? h("div", { class: "gauges" }, Object.entries(gauges).map(([name, gauge]) => [hint(name), gauge(uses.get(id))]))
      : state === "RUNNING" && hint("not measured");
  const columns = {
    ...IDENTITY,
    State: (each) => [stateOf(each), pauseFacts(each), each.summary.results !== "stored" && resultsBadge(each.summary.results)],
    "Last command": ({ summary: { last_command: last }, command_count: total }) => [
      last && [commandBadge(last), commandText(last)],
      total > 0 && hint(count(total, "command")),
    ],
    Time: ({ runtime_seconds: seconds, summary }) => [
      unbroken(duration(seconds)),
      summary.billed_minutes != null && [hint(billed(summary.billed_minutes)), settlement(summary.settled)],
    ],
    ...(uses.size > 0 && { Use: use }),
    "": actionsFor,
  };
  const given = Object.keys(filters).filter((name) => filters[name]);
  const whenEmpty = given.join() === "live" ? "No environment is live." : `None matches.${filters.search ? " A search takes a whole name or id." : ""}`;
  return [table(page.environments, "environment_id", columns, whenEmpty), panel.pager(page.environments, page.next_before_id)];
}
