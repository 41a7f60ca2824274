// The thread's name, the list of threads, and the controls that fork or delete one.

import { call, post, remove } from "./api.js";
import { byId, fill, node } from "./dom.js";
import { action, current, events, loader, repeat, show } from "./view.js";

const addressOf = (thread) => `#${new URLSearchParams({ thread })}`;
const nameIn = (input) => input.value.trim().toWellFormed().normalize();

export function openFromAddress() {
  byId("thread").value = new URLSearchParams(location.hash.slice(1)).get("thread") ?? "first";
  show(nameIn(byId("thread")));
}

addEventListener("hashchange", openFromAddress);

// On `change`, the page would move between the press and the release of a click elsewhere.
byId("thread").oninput = () => {
  show(nameIn(byId("thread")));
  history.replaceState(null, "", addressOf(current.name));
};

byId("fork").onsubmit = action(async (thread) => {
  const name = nameIn(byId("fork").copy);
  await post(thread.url("/forks"), { name });
  byId("fork").reset();
  location.hash = addressOf(name);
});

byId("delete-thread").onclick = action(async (thread) => {
  const url = thread.url();
  if (!confirm(`Delete the thread ${thread.name}, with its files and snapshots?`)) return;
  await remove(url);
  show(current.name);
});

const showThreads = loader(async (thread) => {
  const { threads } = await call("threads");
  return () => fill(byId("threads"), ...threads.map(({ name, busy }) => node("li", {},
    node("a", { href: addressOf(name), ariaCurrent: name === thread.name }, name), busy && " (running)")));
});

events.addEventListener("switch", () => {
  for (const line of document.querySelectorAll("main .error")) fill(line);
  fill(byId("thread-error"), current.fault);
});
events.addEventListener("refresh", showThreads);
repeat(showThreads, () => 2000);
