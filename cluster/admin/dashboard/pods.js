// The table of pods, and the head of one pod's view.

import { bar } from "./charts.js";
import { linkTo } from "./choice.js";
import { bytes, count, empty, h, percent, short, table } from "./dom.js";
import { byPath, KINDS, name, PATHS, pill, podLink } from "./words.js";

const ROWS_IN_VIEW = 10;
const modelOf = (pod) => pod.names[0] ?? pod.model;
const stateOf = (pod) => (pod.cordoned && pod.state === "ready" ? "cordoned" : pod.state);
const phase = (pod) => pod.state === "starting" && pod.phase && h("span", { class: "phase muted" }, pod.phase);
const hits = (row) => row.cached_tokens / row.prompt_tokens || 0;
const rate = (tier) => tier?.hit_tokens / tier?.query_tokens || 0;
// The rows at the foot have only figures. A pod's row has none while they are unavailable.
const ofPod = (cell) => (row) => row.id && cell(row);
const figure = (cell) => (row) => (row.requests === null ? "–" : cell(row));

const tierColumns = (tier, title) => [
  { title: `${title} hit rate`, number: true, sort: (row) => rate(row[tier]), cell: figure((row) => percent(row[tier].hit_tokens, row[tier].query_tokens)) },
  { title: "hit/query", number: true, wide: true, cell: figure((row) => h("span", { class: "muted" }, `${row[tier].hit_tokens}/${row[tier].query_tokens}`)) },
];
const COLUMNS = [
  { title: "Pod", sort: (pod) => pod.id, cell: (row) => (row.id ? podLink(row.id) : row.title) },
  { title: "Hit rate", number: true, sort: hits, cell: figure((row) => [percent(row.cached_tokens, row.prompt_tokens), bar([["hbm", hits(row)]])]) },
  ...tierColumns("hbm", "HBM"),
  ...tierColumns("external", "External"),
  { title: "State", sort: stateOf, cell: ofPod((pod) => [pill(stateOf(pod)), phase(pod)]) },
  { title: "Model", sort: modelOf, cell: ofPod((pod) => name(modelOf(pod))) },
  { title: "Device", sort: (pod) => pod.device, cell: ofPod((pod) => h("span", { title: `${pod.hardware || pod.device} on ${pod.node}` }, pod.device)) },
  { title: "Served", number: true, sort: (row) => row.requests, cell: figure((row) => count(row.requests)) },
  { title: "In flight", number: true, sort: (pod) => pod.in_flight, cell: ofPod((pod) => count(pod.in_flight)) },
  { title: "Queued", number: true, sort: (pod) => pod.queued_tokens, cell: ofPod((pod) => short(pod.queued_tokens)) },
  { title: "Cache fill", number: true, sort: (pod) => pod.cache_fill, cell: ofPod((pod) => percent(pod.cache_fill, 1, 0)) },
];

// It counts as the cluster's problems do: a group lacks what it wants beyond its ready pods.
export function tally({ pods, groups }) {
  const notReady = new Set(pods.filter((each) => each.state !== "ready").map((each) => each.pod));
  const whole = pods.filter((each) => !each.rank); // a data-parallel pod has a row for each rank
  const ready = whole.filter((each) => !notReady.has(each.pod));
  const lacking = ({ name, wanted_pods: wanted }) => Math.max(wanted - ready.filter((each) => each.group === name).length, 0);
  const wanted = groups.reduce((sum, group) => sum + lacking(group), ready.length);
  const others = ["starting", "draining"].map((state) => [whole.filter((each) => each.state === state).length, state]);
  return [`${ready.length} of ${wanted} ready`, ...others.filter(([pods]) => pods).map((each) => each.join(" "))].join(", ");
}

export function list({ pods, gone, totals }, { filter, sort, down }) {
  const fits = (pod) => [pod.id, modelOf(pod), pod.device, pod.node, stateOf(pod)].join(" ").toLowerCase().includes(filter.toLowerCase());
  const shown = pods.filter(fits);
  if (!shown.length) return empty(pods.length ? "No pod fits the filter." : gone?.requests ? "No pod is running." : "No pod has started yet.");
  const { title, sort: key } = COLUMNS.find((column) => column.title === sort && column.sort) ?? COLUMNS[0];
  shown.sort((a, b) => (down ? -1 : 1) * (typeof key(a) === "string" ? key(a).localeCompare(key(b)) : key(a) - key(b)));
  const foot = [gone?.prompt_tokens > 0 && { ...gone, title: "Gone pods" }, totals && { ...totals, title: "All pods" }];
  return table(COLUMNS, shown, { title, down }, foot.filter(Boolean));
}

// A fleet too large for the table to show at once, with its coldest pods first. The table gives the same by keyboard.
export function map({ pods, totals }) {
  const column = (pod) => {
    const height = pod.state === "ready" ? 100 * hits(pod) : 100;
    const fill = h("rect", { class: `hbm ${pod.state}`, y: `${100 - height}%`, width: "100%", height: `${height}%` });
    const link = { href: linkTo({ pod: pod.id }), tabindex: -1, title: `${pod.id}: ${percent(pod.cached_tokens, pod.prompt_tokens)}, ${pod.state}` };
    return h("a", link, h("svg", {}, h("rect", { width: "100%", height: "100%" }), fill));
  };
  const caption = h("p", { class: "muted" }, "Every pod's hit rate, from the lowest");
  return totals && pods.length > ROWS_IN_VIEW && [h("div", {}, pods.toSorted((a, b) => hits(a) - hits(b)).map(column)), caption];
}

export function heading(id, pod, { focus }) {
  const rank = Number.isInteger(pod?.rank) ? `, rank ${pod.rank} of the pod ${pod.pod}` : "";
  const facts = pod ? `${modelOf(pod)} on ${pod.hardware || pod.device}, node ${pod.node}, process ${pod.pid}${rank}` : focus ? "This pod is gone. Its figures are those that it left." : "No running pod has this id.";
  return [h("a", { href: linkTo({ pod: "" }) }, "← All pods"), h("h1", { tabindex: -1 }, id, " ", pod && pill(stateOf(pod))), pod && phase(pod), h("p", { class: "muted" }, facts)];
}

export function cache(pod) {
  if (!pod.cache_groups.length) return h("div", { class: "card" }, empty("This pod has not reported a cache layout."));
  const entries = (field) => (group) => `${count(group[field])} ${group.kind === "mamba" ? "checkpoints" : "blocks"}`;
  const columns = [
    { title: "Kind", cell: (group) => KINDS[group.kind] + (group.span_tokens ? ` of ${count(group.span_tokens)}` : "") },
    { title: "Groups", number: true, cell: (group) => count(group.engine_groups) },
    { title: "Block, in tokens", number: true, cell: (group) => count(group.block_tokens) },
    { title: "On the device", number: true, cell: entries("device_entries") },
    { title: "In host memory", number: true, cell: entries("host_entries") },
  ];
  const host = pod.pool?.host_budget_bytes ? `, host memory ${bytes(pod.pool.host_used_bytes)} of ${bytes(pod.pool.host_budget_bytes)}` : "";
  const facts = `Block ${pod.block_tokens} tokens, match unit ${pod.match_tokens}, device ${percent(pod.cache_fill, 1, 0)} full${host}`;
  const top = h("div", { class: "row" }, h("h2", {}, "Cache groups"), h("span", { class: "muted" }, facts));
  const speeds = byPath(pod.pool?.restore_tokens_per_s ?? {}, PATHS);
  const restores = speeds !== "" && h("p", { class: "muted" }, `Restores, in tokens/s: ${speeds}`);
  return h("section", { class: "card" }, top, h("div", { class: "scroll" }, table(columns, pod.cache_groups)), restores);
}
