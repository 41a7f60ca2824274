// The page of one environment: what it is, what it cost, and what became of its files.

import { read } from "./api.js";
import { entry, fault, h, hint, table, unbroken } from "./dom.js";
import { actionsFor, pauseFacts } from "./environments.js";
import { bytes, count, duration, moment, number } from "./format.js";
import { gauges, measure } from "./gauges.js";
import { commands, refusals, states } from "./history.js";
import { addressedEnvironment, listLink } from "./links.js";
import { resultsBadge, settlement, stateOf } from "./outcomes.js";

// Any other reason is a loss.
const SKIPPED = { excluded: "in the archive", symlink: "in the archive", special_file: "a socket or a FIFO", not_found: "not there" };

const part = (id, title, size, content) => h("section", { id, class: size }, h("h3", {}, title), h("div", {}, content));

export async function environment() {
  const id = addressedEnvironment();
  const report = await read(`environments/${encodeURIComponent(id)}/history`);
  const use = report.environment.state === "RUNNING" && (await measure(id));
  return [
    part("facts", "Environment", "half", facts(report)),
    part("bill", "Usage record", "half", bill(report)),
    part("commands", "Commands", "", commands(report)),
    part("files", "Files", "half", files(report)),
    part("resources", "Resources", "half", resources(report, use)),
    part("states", "States", "half", states(report)),
    part("egress", "Refused egress", "half", refusals(report)),
  ];
}

function facts({ environment: each, uses_image: usesImage }) {
  const search = (term) => listLink({ search: term }, h("bdi", {}, term));
  const labels = Object.entries(each.labels).map(([name, value]) => h("div", {}, search(`${name}=${value}`)));
  return [
    h(
      "dl",
      {},
      entry("State", stateOf(each), pauseFacts(each)),
      each.user_id ? [entry("User", search(each.user_id)), entry("Thread", search(each.thread_id))] : entry("User", "none: a warm sandbox"),
      labels.length > 0 && entry("Labels", labels),
      entry("Runs on", `${each.resource_class} on ${each.backend_id}, `, usesImage ? each.image : "the host's own programs"),
      entry("Created, UTC", moment(each.created_at)),
      each.finished_at && entry("Ended, UTC", moment(each.finished_at)),
    ),
    h("p", { class: "actions" }, actionsFor(each)),
  ];
}

function bill({ environment: each, bill }) {
  const limit = each.max_runtime_seconds && hint(`of at most ${duration(each.max_runtime_seconds)}`);
  if (!bill && each.finished_at) return h("p", { class: "empty" }, "It never ran for a user, and nothing is billed.");
  if (!bill) return [h("dl", {}, entry("Time so far", duration(each.runtime_seconds), " ", limit)), h("p", { class: "hint" }, "The record is written when it ends.")];
  const { running_intervals: intervals } = bill;
  return h(
    "dl",
    {},
    entry("Billed", count(bill.billed_minutes, "minute")),
    entry("Time", duration(bill.runtime_seconds), " ", limit, bill.usage_estimated && h("div", {}, hint("Estimated: until its sandbox was last seen."))),
    entry("Ran, UTC", `${moment(intervals[0][0])} to ${moment(intervals.at(-1)[1])}`, intervals.length > 1 && `, in ${intervals.length} intervals`),
    entry("Gateway", settlement(bill.settled_at), " ", bill.settled_at && hint(moment(bill.settled_at))),
    entry("Its files", bill.artifacts_registered ? "registered" : "not registered", " ", fault(bill.artifact_registration_error)),
  );
}

function files({ environment: each, files }) {
  if (each.workdir_id) return h("p", {}, `Its files are in the workdir ${each.workdir_id}, and stay there.`);
  const rest = (shown, total) => total > shown.length && h("p", { class: "hint" }, `And ${number(total - shown.length)} more.`);
  const path = (text) => h("bdi", {}, text);
  const verb = each.finished_at ? "Stored" : "Stored so far";
  const archive = files.archive_bytes > 0 && `, and an archive of ${bytes(files.archive_bytes)}`;
  return [
    h("p", {}, resultsBadge(files.results), ` ${verb}: ${count(files.stored_count, "file")}, ${bytes(files.stored_bytes)}`, archive, "."),
    each.artifact_upload_error && h("p", {}, fault(each.artifact_upload_error)),
    files.skipped.length > 0 && table(files.skipped, "logical_path", { "Not stored as a file": (file) => path(file.logical_path), Reason: (file) => SKIPPED[file.reason] ?? fault(`lost: ${file.reason.replaceAll("_", " ")}`) }),
    rest(files.skipped, files.skipped_count),
    files.stored.length > 0 && table(files.stored, "path", { Stored: (file) => path(file.path), Size: (file) => unbroken(bytes(file.size_bytes)) }),
    rest(files.stored, files.stored_count),
  ];
}

function resources({ resources: totals }, use) {
  if (use) return h("dl", {}, Object.entries(gauges).map(([name, gauge]) => entry(name, gauge(use))), entry("CPU time", duration(use.cpu_seconds)));
  if (!totals) return h("p", { class: "empty" }, "Not measured.");
  return h(
    "dl",
    {},
    entry("CPU time", duration(totals.cpu_seconds)),
    entry("Largest process", `${bytes(totals.largest_process_bytes)} of ${bytes(totals.memory_limit_bytes)}`),
    entry("Disk", `${bytes(totals.disk_bytes)} of ${bytes(totals.disk_limit_bytes)}`),
  );
}
