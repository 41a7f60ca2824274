// The tables of an environment's page that come from its history.

import { fault, h, hint, table, unbroken } from "./dom.js";
import { duration, moment, number } from "./format.js";
import { commandBadge, commandText, stateBadge } from "./outcomes.js";

const KINDS = { background: "in the background", shell: "in a shell session", python: "Python", terminal: "terminal" };
const time = (each) => unbroken(moment(each.at));

function stderr({ stderr_head: head, stderr_tail: tail }) {
  return head && h("pre", { tabindex: 0, role: "group", "aria-label": "stderr" }, h("span", {}, head, tail && [hint("\n… the middle is left out …\n"), tail]));
}

export function commands({ environment, commands }) {
  const isRunning = (each) => each.status === "running";
  const rows = [...commands.filter((each) => !isRunning(each)), ...commands.filter(isRunning)].reverse();
  const columns = {
    "Time, UTC": time,
    Command: (each) => [commandText(each), hint(KINDS[each.kind]), fault(each.error), stderr(each)],
    Status: commandBadge,
    Duration: (each) => each.seconds != null && unbroken(duration(each.seconds)),
  };
  const total = environment.command_count;
  return [
    table(rows, "at", columns, total ? "Its commands are no longer kept." : "It has run no command."),
    rows.length > 0 && total > rows.length && h("p", { class: "hint" }, `These are the latest of ${number(total)}.`),
  ];
}

export function states({ states }) {
  const columns = { "Time, UTC": time, State: (each) => stateBadge(each.state), Cause: (each) => each.cause };
  return table(states, "at", columns, "None is kept.");
}

export function refusals({ refused_egress: refused }) {
  const columns = { "Latest, UTC": time, Reason: (each) => each.reason, Times: (each) => number(each.count) };
  return table(refused, "reason", columns, "None.");
}
