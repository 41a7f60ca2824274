// Whether environments can be made and why not, and the switch for maintenance.

import { read } from "./api.js";
import { badge, button, entry, h, hint } from "./dom.js";
import { bytes, count, duration, number } from "./format.js";
import { listLink } from "./links.js";
import { confirm, send } from "./actions.js";

const REASONS = {
  ok: "New environments are accepted.",
  warm_pool_degraded: "New environments are accepted, but may start cold.",
  sqlite_unavailable: "The database cannot be written. Every tool call is refused.",
  object_storage_unreachable: "The object store fails. Creates are refused, and destroys keep their workspaces.",
  maintenance: "Maintenance is on. Creates and resumes are refused, and running environments go on.",
  no_backend_available: "Every backend is drained or failing. Creates are refused.",
};
const FULL = ". A new environment waits for room, and is refused if none comes in time.";

export async function readiness() {
  const [{ ready, degraded, reason_code, checks }, stats] = await Promise.all([
    read("readiness", { cached: true }),
    read("stats"),
  ]);
  const isFull = ready && checks.is_full;
  const [tone, verdict] = !ready ? ["bad", "Not ready"] : isFull ? ["warn", "Full"] : degraded ? ["warn", "Degraded"] : ["good", "Ready"];
  const { object_storage: store, warm_pools: pools } = checks;
  const backends = Object.entries(checks.backends).map(([id, state]) =>
    check(`Backend ${id}`, state !== "healthy" && state, `enforces ${checks.enforced_limits[id].join(", ") || "no limit"}`),
  );
  return [
    h(
      "p",
      { class: "verdict" },
      badge(tone, verdict),
      h("span", {}, isFull ? [listLink({ only: "active" }, "Every place is taken"), FULL] : (REASONS[reason_code] ?? reason_code)),
      checks.maintenance ? button("End maintenance", endMaintenance) : button("Start maintenance…", startMaintenance),
    ),
    h(
      "dl",
      {},
      check("Database", checks.sqlite !== "ok" && checks.sqlite, ""),
      check("Object store", store.error, `answered in ${store.probe_duration_ms} ms`),
      backends,
      check("Warm pools", pools.problems.join("; "), listLink({ state: "WARM_IDLE" }, `${pools.idle} idle`), "warn"),
      stats.waiting > 0 && entry("Waiting", `${number(stats.waiting)} for room`),
      entry("Reserved", `${count(stats.reserved_cpu, "CPU")} and ${bytes(stats.reserved_memory_bytes)}`),
      entry("Daemon", `up for ${duration(stats.uptime_seconds)}, using ${bytes(stats.daemon_memory_bytes)}`),
    ),
  ];
}

function check(name, problem, detail, tone = "bad") {
  return problem ? entry(name, h("span", { class: `problem ${tone}` }, problem)) : entry(name, badge("good", "ok"), " ", hint(detail));
}

async function startMaintenance() {
  const confirmed = await confirm({
    title: "Start maintenance?",
    verb: "Start maintenance",
    consequences: () => [
      "Every new environment and every resume is refused until you end it, also after a restart.",
      "Running environments go on, and nothing is lost.",
    ],
  });
  if (confirmed) await send("Start maintenance", ["maintenance"], { enabled: true });
}

function endMaintenance() {
  return send("End maintenance", ["maintenance"], { enabled: false });
}
