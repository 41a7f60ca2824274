// Asks for a confirmation, sends an admin action, and shows its outcome.

import { post } from "./api.js";
import { button, h } from "./dom.js";

const SUCCESS_MILLISECONDS = 6000;

/** Fires "ended" after each action, whatever its outcome. */
export const actions = new EventTarget();

/** `describe(answer)` may give a warning, which like a failure stays until it is dismissed. */
export async function send(title, segments, fields, describe = () => null) {
  const text = h("span", {}, `${title}: under way…`);
  const outcome = h("p", {}, text, button("Dismiss", () => outcome.remove()));
  document.getElementById("outcomes").append(outcome);
  const report = (tone, message) => {
    outcome.className = tone;
    text.textContent = `${title}: ${message}`;
    if (tone === "good") setTimeout(() => outcome.remove(), SUCCESS_MILLISECONDS);
    else document.getElementById("outcomes").append(outcome);
  };
  try {
    const warning = describe(await post(segments, fields));
    report(warning ? "warn" : "good", warning ?? "done.");
  } catch (error) {
    report("bad", error.message);
  }
  actions.dispatchEvent(new Event("ended"));
}

/**
 * Resolves to null if the operator cancels, and otherwise to whether the option was ticked.
 * `consequences(isTicked)` gives the paragraphs, which follow the option as it changes.
 */
export async function confirm({ title, verb, consequences, option, isDangerous = false }) {
  const box = h("input", { type: "checkbox" });
  const text = h("div");
  const explain = () => {
    const paragraphs = consequences(box.checked).filter(Boolean);
    text.replaceChildren(...paragraphs.map((each) => h("p", {}, each)));
  };
  box.addEventListener("change", explain);
  explain();
  const content = [text, option && h("label", {}, box, option)];
  return (await ask(title, verb, content, isDangerous)) ? { isTicked: box.checked } : null;
}

/** Resolves to null if the operator cancels. Otherwise `value` is a number, or null for none. */
export async function askNumber({ title, verb, label, value, advice }) {
  const field = h("input", { type: "number", min: 0, value, autofocus: true });
  const content = [h("label", {}, label, field), h("p", { class: "hint" }, advice)];
  return (await ask(title, verb, content, false)) ? { value: field.value === "" ? null : Number(field.value) } : null;
}

/** Unless the content takes the focus, Cancel has it, so that a stray Enter does no harm. */
function ask(title, verb, content, isDangerous) {
  const cancel = button("Cancel", () => dialog.close(), { type: "button", autofocus: true });
  const go = h("button", { value: "confirmed", class: isDangerous ? "danger" : "primary" }, verb);
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), h("form", { method: "dialog" }, content, h("footer", {}, cancel, go)));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "confirmed");
    }),
  );
}
