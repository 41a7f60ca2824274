// One turn: its output, its plots, its preview, how it ended, and its controls.

import { cost } from "./account.js";
import { post } from "./api.js";
import { count, errorLine, fill, node } from "./dom.js";
import { action } from "./view.js";

const STATES = { starting: "Starting the sandbox…", running: "Running…", saving: "Storing its files…" };

export class TurnCard {
  hasEnded = false;

  constructor(url, { title, started_at }) {
    const port = node("input", { value: "8000", inputMode: "numeric", size: 5 });
    this.status = node("p", { role: "status" });
    this.streams = { stdout: new Stream("stdout", "Output"), stderr: new Stream("stderr", "Errors") };
    this.messages = node("div");
    this.preview = node("div");
    this.results = node("div");
    this.stop = node("button", { onclick: action(() => post(`${url}/stop`)) }, "Stop");
    this.expose = node("form", { onsubmit: action(() => post(`${url}/preview`, { port: Number(port.value) })) },
      node("label", {}, "Port ", port), " ", node("button", {}, "Preview"));
    this.rollBack = node("button", {
      onclick: action(() => confirm("Put /workspace back as it was before this turn?") && post(`${url}/rollback`)),
    }, "Roll back to before this turn");
    this.element = node("article", { tabIndex: -1 },
      node("h3", {}, title), node("p", { className: "quiet" }, new Date(started_at).toLocaleString()),
      this.status, this.messages, this.streams.stdout.element, this.streams.stderr.element, this.preview, this.results,
      node("div", { className: "row" }, this.stop, this.expose, this.rollBack, errorLine()));
  }

  update(record) {
    if (this.hasEnded) return;
    this.hasEnded = record.state === "ended";
    const focused = document.activeElement;
    fill(this.status, STATES[record.state] ?? summary(record));
    for (const [name, stream] of Object.entries(this.streams)) stream.update(record[name], record.cut[name]);
    fill(this.messages, ...[...new Set([...record.problems, ...record.notices])]
      .map((text) => node("p", { className: "warning" }, text)));
    fill(this.preview, ...(record.preview_url ? preview(record.preview_url) : []));
    if (this.hasEnded) fill(this.results, ...record.displays.map(display), ...resultFiles(record));
    this.stop.hidden = !record.can_stop;
    this.expose.hidden = record.state !== "running";
    this.rollBack.hidden = !(this.hasEnded && record.snapshot_id);
    if (this.element.contains(focused) && !focused.checkVisibility()) this.element.focus({ preventScroll: true });
  }
}

class Stream {
  constructor(className, title) {
    this.note = node("p", { className: "warning" });
    this.text = node("pre", { tabIndex: 0, role: "region", ariaLabel: title });
    this.element = node("div", { className }, node("h4", {}, title), this.note, this.text);
  }

  // It follows the end, unless the user has scrolled up.
  update(text, cut) {
    const isAtEnd = this.text.scrollHeight - this.text.scrollTop - this.text.clientHeight < 20;
    this.element.hidden = !text;
    this.note.hidden = !cut;
    fill(this.note, cut && `${count(cut, "character")} cut from the middle. To keep all of it, write it to a file.`);
    fill(this.text, plain(text));
    if (isAtEnd) this.text.scrollTop = this.text.scrollHeight;
  }
}

// As a terminal would leave it: without colour codes, and with the last state of a progress bar.
const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n")
  .map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");

const summary = ({ outcome, charge, is_paused }) => outcome.replace(/[^.]$/, "$&.")
  + (charge ? ` Billed ${cost(charge)}.` : is_paused ? " The sandbox is paused, and is billed when it ends." : "");

// A preview has an origin of its own, so `allow-same-origin` does not give it this page's.
const preview = (url) => [
  node("p", {}, node("a", { href: url, target: "_blank", rel: "noreferrer" }, "Open the preview in a new tab")),
  node("iframe", { title: "Preview", sandbox: "allow-scripts allow-same-origin allow-forms", src: url }),
];

const LOAD_NOTHING = `<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">`;

// User code wrote these. If they ran scripts or loaded URLs, the browser would be their way past the egress policy.
function display({ png_base64, jpeg_base64, svg, html, text, markdown, latex, json_text }) {
  const src = png_base64 ? `data:image/png;base64,${png_base64}`
    : jpeg_base64 ? `data:image/jpeg;base64,${jpeg_base64}`
    : svg && `data:image/svg+xml,${encodeURIComponent(svg)}`;
  if (src) return node("img", { src, alt: text ?? "A plot" });
  if (html) return node("iframe", { title: "A result of the cell", sandbox: "", srcdoc: LOAD_NOTHING + html });
  return node("pre", { tabIndex: 0 }, markdown ?? latex ?? json_text ?? text);
}

function resultFiles({ files, file_count }) {
  const names = files.slice(0, 5).map((file) => file.logical_path).join(", ");
  const images = files.filter((file) => file.mime_type?.startsWith("image/")).slice(0, 8);
  return [
    file_count && node("p", { className: "quiet" }, `Stored ${count(file_count, "file")}: ${names}${file_count > 5 ? ", …" : ""}`),
    // A version that has been replaced or deleted can no longer be read.
    ...images.map(({ file_id, logical_path }) =>
      node("img", { src: `files/${file_id}`, alt: logical_path, onerror: (event) => event.target.remove() })),
  ];
}
