import { clock, h } from "./dom.js";

const WIDTH = 400, HEIGHT = 128, LEFT = 48, TOP = 8, BOTTOM = 108;
const SPANS = [240, 600, 1200, 3600]; // a young cluster's few minutes fill the chart

// `parts` holds [class, share] pairs, drawn end to end. The figures always stand beside it as text.
export function bar(parts) {
  let start = 0;
  const rects = parts.map(([kind, share]) => {
    const width = 100 * (share || 0);
    return h("rect", { class: kind, x: `${(start += width) - width}%`, width: `${width}%`, height: "100%" });
  });
  return h("svg", { class: "bar", "aria-hidden": true }, h("rect", { width: "100%", height: "100%" }), rects);
}

// The last `span` seconds as stacked columns. A layer is {kind, name, value}, where `value` reads a point.
export function chart(title, { points, now, span: longest, zooms }, layers, format, top) {
  const heights = points.map((point) => layers.map(({ value }) => value(point) || 0));
  const totals = heights.map((stack) => stack.reduce((sum, each) => sum + each, 0));
  top ??= roundUp(Math.max(...totals, 0));
  const span = (zooms && SPANS.find((each) => now - points[0]?.start <= each)) || longest;
  const x = (moment) => LEFT + (WIDTH - LEFT) * Math.max(1 - (now - moment) / span, 0);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const times = [[LEFT, "start", `${span / 60} min ago`], [(LEFT + WIDTH) / 2, "middle", `${span / 120} min`], [WIDTH, "end", "now"]].map(
    ([at, anchor, text]) => h("text", { x: at, y: HEIGHT - 3, "text-anchor": anchor }, text),
  );
  const columns = points.map((point, place) => {
    const width = Math.max(x(point.end) - x(point.start) - 0.5, 1.5);
    let base = 0;
    return heights[place].map((value, layer) => {
      const box = { x: x(point.end) - width, width, y: y((base += value)), height: BOTTOM - y(value) };
      const tip = h("title", {}, `${clock(point.end)}  ${layers[layer].name} ${format(value)}`);
      return value > 0 && h("rect", { class: layers[layer].kind, ...box }, tip);
    });
  });
  const period = longest < 3600 ? `the last ${longest / 60} min` : "the last hour";
  const remark = points.some((point) => point.prompt) ? `${format(0)} for every request` : `Nothing in ${period}`;
  const quiet = !totals.some(Boolean) && h("text", { x: (LEFT + WIDTH) / 2, y: 38, "text-anchor": "middle" }, remark);
  const legend = layers.length > 1 && h("span", { class: "muted" }, layers.map(({ kind, name }) => h("span", { class: `key ${kind}` }, name)));
  const label = `${title} over ${period}, at most ${format(Math.max(...totals, 0))}`;
  const drawing = h("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, grid, times, columns, quiet);
  return h("div", { class: "card" }, h("div", { class: "row" }, h("h2", {}, title), legend), drawing);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 2, 4, 6, 10].find((step) => step * power >= value);
}
