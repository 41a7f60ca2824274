// How an environment, a command and a bill turned out, in the words that every panel uses.

import { badge, code, fault, h, hint, unbroken } from "./dom.js";
import { count } from "./format.js";

const TONES = { RUNNING: "good", STOPPING_FAILED: "bad", FAILED: "bad", ORPHAN: "warn" };
const STOP_REASONS = {
  destroyed: "destroyed by its owner",
  deadline: "reached its time limit",
  idle: "idle for too long",
  preempted: "gave way to its owner's new work",
  expired: "paused for too long",
  evicted: "evicted from the cluster",
  lost: "its sandbox was lost",
};
const ENDINGS = {
  running: ["plain", "running"],
  timeout: ["bad", "timed out"],
  out_of_memory: ["bad", "out of memory"],
  disk_full: ["bad", "disk full"],
  cancelled: ["warn", "cancelled"],
  stopped: ["warn", "stopped"],
  error: ["bad", "call failed"],
  unknown: ["warn", "end not seen"],
};
const RESULTS = { stored: ["good", "results stored"], partial: ["warn", "some results lost"], lost: ["bad", "results lost"] };

export const stateBadge = (state) => badge(TONES[state] ?? "plain", state);

export const resultsBadge = (results) => results && badge(...RESULTS[results]);

export function stopReason({ stop_reason: reason, force_destroy_at: forced }) {
  return reason === "destroyed" && forced ? "force-destroyed" : (STOP_REASONS[reason] ?? reason);
}

export const stateOf = (each) => [stateBadge(each.state), each.stop_reason && hint(stopReason(each)), fault(each.error)];

export function commandBadge({ status, exit_code: exitCode }) {
  return status === "exited" ? badge(exitCode ? "bad" : "good", `exit ${exitCode}`) : badge(...ENDINGS[status]);
}

export const commandText = ({ summary, kind }) => (summary ? h("bdi", { class: "source" }, code(summary)) : hint(kind === "terminal" ? "a shell" : "nothing"));

export const billed = (minutes) => unbroken(count(minutes, "billed minute"));

export const settlement = (isSettled) => (isSettled ? badge("plain", "settled") : badge("warn", "not settled"));
