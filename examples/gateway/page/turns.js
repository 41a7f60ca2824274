// The form that begins a turn, and the thread's turns. The Gateway holds all of their state, so a
// page that is reloaded, or a second one, shows the same.

import { call, post } from "./api.js";
import { byId, fill, node } from "./dom.js";
import { TurnCard } from "./turn-card.js";
import { action, current, events, loader, refresh, repeat } from "./view.js";

let cards = new Map(), isBusy = false, lastSeen = null;

const form = byId("run");

form.onsubmit = action((thread) => post(thread.url("/turns"), {
  command: form.command.value,
  language: form.language.value,
  resource_class: form.size.value,
  timeout_seconds: Number(form.seconds.value),
  snapshot: form.snapshot.checked,
  keep: form.keep.checked,
  wait: false,
}));

form.command.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};

const showTurns = loader(async (thread) => {
  const { turn_ids: ids, busy } = await call(thread.url("/turns"));
  const changing = ids.filter((id) => !cards.get(id)?.hasEnded);
  const records = await Promise.all(changing.map((id) => call(thread.url(`/turns/${id}`))));
  return () => {
    // Oldest first. A card is never moved, which would reload its frames.
    for (const record of records.reverse()) {
      if (!cards.has(record.turn_id)) {
        cards.set(record.turn_id, new TurnCard(thread.url(`/turns/${record.turn_id}`), record));
        byId("turns").prepend(cards.get(record.turn_id).element);
      }
      cards.get(record.turn_id).update(record);
    }
    for (const [id, card] of cards) if (!ids.includes(id) && cards.delete(id)) card.element.remove();
    if (ids.length) byId("no-turns")?.remove();
    else fill(byId("turns"), node("p", { id: "no-turns", className: "quiet" }, "No turns yet."));

    // A refusal because a turn was running no longer holds.
    if (isBusy && !busy) fill(form.querySelector(".error"));
    isBusy = busy;
    fill(byId("run-state"), busy && "A turn is running. It goes on if you leave this page.");
    // A turn that began or ended may have changed the files and the balance.
    const seen = `${ids[0]} ${busy} ${cards.get(ids[0])?.hasEnded}`, before = lastSeen;
    lastSeen = seen;
    if (before && before !== seen) refresh();
  };
}, (message) => fill(byId("thread-error"), current.fault ?? message));

events.addEventListener("switch", () => {
  cards = new Map();
  lastSeen = null;
  fill(byId("turns"));
  fill(byId("run-state"));
});
events.addEventListener("refresh", showTurns);
repeat(showTurns, () => isBusy ? 250 : 1000);
