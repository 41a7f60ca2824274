// Backends and warm pools.

import { read } from "./api.js";
import { badge, button, fault, hint, table } from "./dom.js";
import { listLink } from "./links.js";
import { bytes } from "./format.js";
import { askNumber, confirm, send } from "./actions.js";

const fact = ([name, value]) => hint(name === "free_bytes" ? `${bytes(value)} free` : `${name}: ${value}`);

export async function backends() {
  const { backends } = await read("backends");
  return table(backends, "backend_id", {
    Backend: (each) => [each.backend_id, hint(each.resource_classes.join(", ")), Object.entries(each.facts).map(fact)],
    State: (each) => [
      each.healthy ? badge("good", "healthy") : badge("bad", "failing"),
      each.drain && badge("warn", "drained"),
      each.active_envs >= each.capacity && badge("warn", "full"),
      each.healthy ? each.last_error && hint(`Last error: ${each.last_error}`) : fault(each.last_error),
    ],
    Load: ({ backend_id, ...each }) => [
      listLink({ backend_id, only: "active" }, `${each.active_envs} of ${each.capacity}`),
      hint("and ", listLink({ backend_id, only: "warm" }, `${each.warm_envs} warm`)),
      each.paused_envs > 0 && hint("and ", listLink({ backend_id, state: "PAUSED" }, `${each.paused_envs} paused`), ` (${each.frozen_envs} frozen)`),
    ],
    Errors: (each) => [each.error_count, each.error_count > 0 && hint("since the daemon started")],
    "": ({ backend_id: id, drain }) =>
      drain ? button("Resume", () => send(`Resume ${id}`, ["backends", id, "resume"])) : button("Drain…", () => drainBackend(id)),
  });
}

async function drainBackend(id) {
  const confirmed = await confirm({
    title: `Drain ${id}?`,
    verb: "Drain",
    consequences: () => [
      "It takes no new environments until you resume it. If no other backend can, creates are refused.",
      "Its running environments go on, and nothing is lost. Its paused ones cannot resume meanwhile.",
    ],
  });
  if (confirmed) await send(`Drain ${id}`, ["backends", id, "drain"]);
}

export async function pools() {
  const { pools } = await read("warm-pools");
  const action = (pool, verb) =>
    button(verb, () => send(`${verb} the ${pool.resource_class} pool`, ["warm-pools", pool.pool_key, verb.toLowerCase()]));
  const columns = {
    Pool: (each) => [`${each.resource_class} on ${each.backend_id}`, hint(each.uses_image ? each.image : "the host's own programs")],
    State: (each) => [each.enabled ? badge("good", "enabled") : badge("warn", "drained"), each.enabled && fault(each.last_error)],
    Idle: ({ pool_key, ...each }) => [
      listLink({ pool_key, state: "WARM_IDLE" }, `${each.current_idle} of ${each.min_idle}`),
      each.current_warming > 0 && hint(listLink({ pool_key, state: "WARMING" }, `${each.current_warming} warming`)),
      each.configured_min_idle != null && hint(`resized from ${each.configured_min_idle}`),
    ],
    "": (each) => (each.enabled ? [button("Resize…", () => resize(each)), action(each, "Refill"), action(each, "Drain")] : action(each, "Resume")),
  };
  return table(pools, "pool_key", columns, "No warm pools are configured, so every environment starts cold.");
}

async function resize(pool) {
  const answer = await askNumber({
    title: `Resize the ${pool.resource_class} pool`,
    verb: "Resize",
    label: "Warm sandboxes",
    value: pool.min_idle,
    advice: `The size outlasts a restart. Leave it empty for the configured size, which is ${pool.configured_min_idle ?? pool.min_idle}.`,
  });
  if (answer) await send(`Resize the ${pool.resource_class} pool`, ["warm-pools", pool.pool_key, "resize"], { min_idle: answer.value });
}
