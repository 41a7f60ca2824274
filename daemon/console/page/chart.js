// A bar chart. Widths are percentages, so that it fits any screen while its text keeps its size.

import { svg } from "./dom.js";
import { number } from "./format.js";

const [TOP, BASE, HEIGHT] = [18, 158, 178];
const BARS_TO_A_LABEL = 6;

export function barChart(bars, description) {
  const ceiling = roundUp(Math.max(...bars.map((bar) => bar.value)));
  const heightOf = (value) => ((BASE - TOP) * value) / ceiling;
  const across = (slots) => `${(100 * slots) / bars.length}%`;
  const rule = (value) => {
    const y = BASE - heightOf(value);
    return [svg("line", { x2: "100%", y1: y, y2: y }), value > 0 && svg("text", { y: y - 4, class: "scale" }, number(value))];
  };
  const column = ({ label, value }, index) => {
    const height = value && Math.max(heightOf(value), 2);
    const box = { x: across(index + 0.12), width: across(0.76), y: BASE - height, height };
    const isLabelled = (bars.length - 1 - index) % BARS_TO_A_LABEL === 1;
    return [
      svg("rect", box, svg("title", {}, `${label}: ${number(value)}`)),
      isLabelled && svg("text", { x: across(index + 0.5), y: HEIGHT - 4, "text-anchor": "middle" }, label),
    ];
  };
  const frame = { width: "100%", height: HEIGHT, role: "img", "aria-label": description };
  return svg("svg", frame, bars.map(column), [0, ceiling / 2, ceiling].map(rule));
}

/** To a figure whose half is whole and round too. */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * magnitude).find((each) => each >= value);
}
