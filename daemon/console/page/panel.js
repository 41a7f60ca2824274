// A section of the page that loads by itself, so that one slow or failing route spoils no other.

import { button, h, patch } from "./dom.js";

const TYPING_MILLISECONDS = 300;

export class Panel {
  #section;
  #body = h("div");
  #fault = h("p", { class: "fault", role: "alert" });
  #draw;
  #period;
  #timer;
  #turn = 0;
  #cursors = [];
  #isPastEnd = false;

  /** `draw(panel)` loads and returns the content. It is called again after `seconds`. */
  constructor(id, draw, seconds = 5) {
    this.#section = document.getElementById(id);
    this.#section.append(this.#fault, this.#body);
    this.#draw = draw;
    this.#period = seconds * 1000;
    this.#section.addEventListener("submit", (event) => event.preventDefault());
    this.#section.addEventListener("input", () => {
      this.#cursors = [];
      this.#plan(TYPING_MILLISECONDS);
    });
  }

  get filters() {
    const given = new FormData(this.#section.querySelector("form"));
    return Object.fromEntries([...given].map(([name, value]) => [name, value.trim()]));
  }

  /** Where the present page starts. The first has none. */
  get cursor() {
    return this.#cursors.at(-1);
  }

  pager(rows, nextCursor) {
    this.#isPastEnd = !rows.length && this.#cursors.length > 0;
    const turnTo = (cursors) => () => {
      this.#cursors = cursors;
      this.refresh();
    };
    const [isFirst, isLast] = [!this.#cursors.length, nextCursor == null];
    if (isFirst && isLast) return null;
    return h(
      "nav",
      {},
      button("Previous", turnTo(this.#cursors.slice(0, -1)), { disabled: isFirst }),
      `Page ${this.#cursors.length + 1}`,
      button("Next", turnTo([...this.#cursors, nextCursor]), { disabled: isLast }),
    );
  }

  async refresh() {
    this.stop();
    const turn = this.#turn;
    const [drawn] = await Promise.allSettled([this.#draw(this)]);
    if (turn !== this.#turn) return;
    // Its rows have gone, and an empty page would say that there are none at all.
    if (drawn.value && this.#isPastEnd) {
      this.#cursors.pop();
      return this.refresh();
    }
    const hadFocus = this.#body.contains(document.activeElement);
    if (drawn.value) patch(this.#body, h("div", {}, drawn.value));
    // The keyboard stays in this section when the focused row goes.
    if (hadFocus && document.activeElement === document.body) this.#section.querySelector("h2").focus();
    this.#fault.textContent = drawn.reason?.message ?? "";
    this.#section.classList.toggle("stale", !drawn.value);
    this.#plan(this.#period);
  }

  /** Forgets what it shows, which is about something else by now. */
  clear() {
    this.#body.replaceChildren();
    this.#fault.textContent = "";
  }

  /** An answer that is still on its way is then ignored. */
  stop() {
    clearTimeout(this.#timer);
    this.#turn += 1;
  }

  #plan(milliseconds) {
    this.stop();
    this.#timer = setTimeout(() => this.refresh(), milliseconds);
  }
}
