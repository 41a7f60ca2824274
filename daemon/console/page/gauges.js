// What a running environment uses now.

import { read } from "./api.js";
import { h, hint, unbroken } from "./dom.js";
import { bytes, number } from "./format.js";

// A browser opens six connections to a host, and the other panels need some.
const MEASURED_AT_ONCE = 3;
const MEASURE_MILLISECONDS = 2000;

const gauge = (name, used, limit, text) => (use) => [
  h("meter", { value: use[used], max: use[limit], high: use[limit] * 0.85, "aria-label": name }),
  hint(unbroken(`${text(use[used])} of ${text(use[limit])}`)),
];

export const gauges = {
  CPU: gauge("CPU", "cpu_cores", "cpu_limit", number),
  Memory: gauge("Memory", "memory_bytes", "memory_limit_bytes", bytes),
  Disk: gauge("Disk", "disk_bytes", "disk_limit_bytes", bytes),
};

/** User code can stall its agent, so one that is slow or gone gives null and holds up nothing. */
export function measure(id) {
  const route = `environments/${encodeURIComponent(id)}/resource-usage`;
  return read(route, {}, { milliseconds: MEASURE_MILLISECONDS }).catch(() => null);
}

export async function measureAll(ids) {
  const [waiting, uses] = [[...ids], new Map()];
  const work = async () => {
    for (let id; (id = waiting.shift()); ) uses.set(id, await measure(id));
  };
  await Promise.all(Array.from({ length: MEASURED_AT_ONCE }, work));
  return uses;
}
