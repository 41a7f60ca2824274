// The terminal. It is a turn of its own, which ends with its shell or with this page.
// Terminal and FitAddon come from xterm.js, and RemoteTerminal from terminal.js.

import { cost } from "./account.js";
import { post } from "./api.js";
import { byId, fill, node } from "./dom.js";
import { current, events, refresh } from "./view.js";

const HINT = "It is a turn, which ends with the shell or with this page.";
let screen, fit, owner = null, state = "", isOpen = false;

function draw() {
  const isHere = owner === current.name;
  byId("open-terminal").disabled = isOpen;
  byId("terminal").hidden = !isHere;
  fill(byId("terminal-state"), isHere ? state : isOpen ? `A terminal is open in the thread ${owner}.` : HINT);
  if (isHere) fit?.fit();
}

function showState(text) {
  state = text;
  draw();
}

byId("open-terminal").onclick = async () => {
  if (current.fault) return byId("thread").focus();
  const url = current.url(`/terminals/${crypto.randomUUID()}`);
  screen?.dispose();
  [owner, isOpen, fit] = [current.name, true, null];
  showState("Connecting…");
  screen = new Terminal({ fontSize: 14, fontFamily: "monospace" });
  screen.loadAddon(fit = new FitAddon.FitAddon());
  screen.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && (event.shiftKey || !isOpen)));
  byId("terminal").replaceChildren(node("div", { style: "height: 100%" }));
  screen.open(byId("terminal").firstChild);
  fit.fit();
  screen.focus();

  const remote = new RemoteTerminal(screen, (fields) => post(`${url}/ticket`, fields), showState);
  const ended = post(url, { rows: screen.rows, columns: screen.cols }).then(summary, (error) => error.message);
  remote.run();
  const outcome = await ended;
  Object.assign(remote, { isOver: true, showState() {} });
  isOpen = false;
  showState(outcome);
  refresh();
};

const summary = ({ exit_code, charge, problems }) => [
  `${exit_code === null ? "Its sandbox was stopped" : `Exit status ${exit_code}`}, ${charge ? cost(charge) : "not charged yet"}.`,
  ...problems,
].join(" ");

events.addEventListener("switch", draw);
addEventListener("resize", draw);
addEventListener("beforeunload", (event) => { if (isOpen) event.preventDefault(); });
