// Snapshots, and the actions that pause and resume an environment.

import { read } from "./api.js";
import { confirm, send } from "./actions.js";
import { button, code, h, hint, table, unbroken } from "./dom.js";
import { bytes, moment } from "./format.js";
import { environmentLink } from "./links.js";
import { loss, whose } from "./stop.js";

const PAGE_SIZE = 10;

export async function snapshots(panel) {
  const { filters } = panel;
  const page = await read("snapshots", { ...filters, limit: PAGE_SIZE, before_id: panel.cursor });
  const columns = {
    Snapshot: (each) => [code(each.snapshot_id), each.name && hint(each.name)],
    "User and thread": (each) => [each.user_id, hint(each.thread_id)],
    "Taken from": (each) => [environmentLink(each.environment_id), hint(`${each.resource_class}, image ${each.image}`)],
    Size: (each) => unbroken(bytes(each.size_bytes)),
    Taken: (each) => [unbroken(moment(each.created_at)), hint(unbroken(`expires ${moment(each.expires_at)}`))],
    "": (each) => button("Delete…", () => remove(each), { class: "risky" }),
  };
  const whenEmpty = filters.user_id ? "None matches. A filter takes the whole name." : "No snapshot is stored.";
  return [
    table(page.snapshots, "snapshot_id", columns, whenEmpty),
    hint(`In the object store, snapshots take ${bytes(page.snapshot_bytes)} and paused environments ${bytes(page.paused_bytes)}.`),
    panel.pager(page.snapshots, page.next_before_id),
  ];
}

async function remove({ snapshot_id: id, user_id: user }) {
  const confirmed = await confirm({
    title: "Delete this snapshot?",
    verb: "Delete",
    isDangerous: true,
    consequences: () => [
      [code(id), " belongs to ", h("bdi", {}, user), "."],
      loss("Its files will be lost for good."),
      "Environments that were made from it are not affected.",
    ],
  });
  if (confirmed) await send(`Delete ${id}`, ["snapshots", id, "remove"]);
}

export async function pause(environment) {
  const id = environment.environment_id;
  const confirmed = await confirm({
    title: "Pause this environment?",
    verb: "Pause",
    option: "Pause it even if its processes cannot be frozen",
    consequences: (mayEnd) => [
      whose(environment),
      "Its code, its bill and its deadline stop, and its files are kept. Calls to it fail until you or its owner resume it.",
      mayEnd
        ? loss("If its processes cannot be frozen, they are ended.")
        : "If its processes cannot be frozen, it goes on running. Frozen processes are ended later, when it moves to disk.",
    ],
  });
  if (confirmed) await send(`Pause ${id}`, ["environments", id, "pause"], { require_freezer: !confirmed.isTicked });
}

export async function resume(environment) {
  const id = environment.environment_id;
  const confirmed = await confirm({
    title: "Resume this environment?",
    verb: "Resume",
    consequences: () => [whose(environment), "Its owner is billed again, until it is paused or ends."],
  });
  const describe = (resumed) => (resumed.processes_kept ? null : "it runs with its files, but without its processes.");
  if (confirmed) await send(`Resume ${id}`, ["environments", id, "resume"], {}, describe);
}
