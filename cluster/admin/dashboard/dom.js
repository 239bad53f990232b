// Elements from data. Text only ever becomes a text node or an attribute's value, so no name can become markup.

const SVG = new Set(["svg", "rect", "line", "text", "title"]);

export function h(tag, attributes = {}, ...children) {
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

// Changes the element's contents in place, so that focus, selection and scrolling outlast a refresh.
export function show(element, ...children) {
  patch(element, [...h("div", {}, ...children).childNodes]);
}

function patch(parent, wanted) {
  wanted.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) old.data === node.data || (old.data = node.data);
    else if (!old.isEqualNode(node)) {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      patch(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

// A column is {title, cell, number?, wide?, sort?}. A phone leaves the wide ones out. `order` is the {title, down} of the sorted one.
export function table(columns, rows, order, foot = []) {
  const style = ({ number, wide }) => [number && "number", wide && "wide"].filter(Boolean).join(" ") || null;
  const heading = (column) => {
    const { title, sort } = column;
    const direction = order?.title === title ? (order.down ? "descending" : "ascending") : null;
    const content = sort ? h("button", { type: "button", "data-sort": title }, title) : title;
    return h("th", { scope: "col", class: style(column), "aria-sort": direction }, content);
  };
  const line = (row) => h("tr", {}, columns.map((column) => h("td", { class: style(column) }, column.cell(row))));
  return h("table", {}, h("thead", {}, h("tr", {}, columns.map(heading))), h("tbody", {}, rows.map(line)), foot.length > 0 && h("tfoot", {}, foot.map(line)));
}

export const empty = (text) => h("p", { class: "empty" }, text);
// The cluster's sentences put commands and settings between backticks.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", {}, part) : part));
export const count = (value) => value.toLocaleString("en");
export const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
export const percent = (part, whole = 1, digits = 2) => (whole ? `${((100 * part) / whole).toFixed(digits)}%` : "–");
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const moment = (seconds) => (Date.now() / 1000 - seconds < 12 * 3600 ? "" : `${new Date(seconds * 1000).toLocaleDateString()} `) + clock(seconds);
export const bytes = (value) => (value < 2 ** 30 ? `${Math.round(value / 2 ** 20)} MiB` : `${(value / 2 ** 30).toFixed(1)} GiB`);

export function duration(seconds) {
  if (seconds == null) return "–";
  const [scale, unit] = seconds < 1 ? [0.001, "ms"] : seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${(seconds / scale).toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit}`;
}
