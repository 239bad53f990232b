// What several parts of the page say in the same way.

import { linkTo } from "./choice.js";
import { count, empty, h } from "./dom.js";

export const DEFAULT_TENANT = "(default)";
export const KINDS = { full: "Full attention", mamba: "Mamba", window: "Sliding window", chunked: "Chunked attention", draft_window: "Draft window" };
export const PATHS = { host: "host memory", peer: "other pods", store: "the store" };
export const name = (text) => h("span", { class: "name", title: text }, text);
export const podLink = (id) => h("a", { class: "name", title: id, href: linkTo({ pod: id }) }, id);
export const requestLink = (id) => h("a", { class: "name id", title: id, href: linkTo({ request: id }) }, id);
export const pill = (state) => h("span", { class: `pill ${state}` }, state);
export const tokens = (title, field) => ({ title, number: true, cell: (row) => (row[field] == null ? "–" : count(row[field])) });

// Why a figure is not shown.
export function missing({ absence, now }) {
  if (absence) return absence;
  return now ? "Unavailable: the cluster has no record of this pod." : "Unavailable while Redis is away.";
}
export const unavailable = (view) => empty(missing(view));

export function byPath(figures, names) {
  const paths = Object.keys(names).filter((path) => figures[path]);
  return paths.map((path) => `${count(Math.round(figures[path]))} from ${names[path]}`).join("; ");
}
