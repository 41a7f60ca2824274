// Which thread the page shows. Each panel listens for these events:
//   switch   Another thread is shown: clear everything at once.
//   refresh  Something may have changed: load it again.

import { NoAnswer } from "./api.js";

export const events = new EventTarget();
export const refresh = () => events.dispatchEvent(new Event("refresh"));

// Each switch makes a new object, so `thread !== current` means that an answer came too late.
export let current;

export function show(name) {
  // The Gateway checks names too, but a URL cannot carry these to it.
  const fault = !name ? "Type a thread's name."
    : /^\.|[/\\]/.test(name) ? "A thread's name cannot have a slash, or start with a dot." : null;
  const url = (rest = "") => {
    if (fault) throw new Error(fault);
    return `threads/${encodeURIComponent(name)}${rest}`;
  };
  current = { name, fault, url, isLive: false };
  events.dispatchEvent(new Event("switch"));
  refresh();
}

// Wraps `load(thread)`, which returns a function that draws. A late answer is never drawn.
// Only one load runs at a time, so a slow one cannot use up the browser's connections.
export function loader(load, showError = () => {}) {
  let running = null, isDue = false;
  async function run() {
    while (isDue) {
      isDue = false;
      const thread = current;
      const { draw, error } = await load(thread).then((draw) => ({ draw }), (error) => ({ error }));
      if (thread !== current) continue;
      draw?.();
      // The banner says that the Gateway is down, and the thread's field that its name is bad.
      showError(!error || error instanceof NoAnswer || thread.fault ? "" : error.message);
    }
  }
  return () => {
    isDue = true;
    return running ??= run().finally(() => { running = null; });
  };
}

// Makes `work(thread)` a control's handler. Its error goes to the nearest error line.
export function action(work) {
  let isBusy = false;
  return async (event) => {
    event.preventDefault();
    if (isBusy) return;
    const thread = current;
    const line = event.currentTarget.closest(":has(.error)").querySelector(".error");
    isBusy = true;
    line.textContent = "";
    try {
      await work(thread);
    } catch (error) {
      if (thread === current) line.textContent = error.message;
    }
    isBusy = false;
    refresh();
  };
}

// Calls `work` for ever, with a pause of `milliseconds()` after each call.
export async function repeat(work, milliseconds) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, milliseconds()));
    await work();
  }
}
