// Each part of the page, from the body of /warmpod/overview.

import { bar, chart } from "./charts.js";
import { bytes, clock, count, duration, empty, h, percent, short, table } from "./dom.js";

const KINDS = { full: "Full attention", mamba: "Mamba", window: "Sliding window", chunked: "Chunked attention", draft_window: "Draft window" };
const PATHS = { host: "host memory", peer: "other pods", store: "the store" };
const ROWS_IN_VIEW = 10;
const rate = (tier) => (tier.query_tokens ? tier.hit_tokens / tier.query_tokens : 0);
const name = (text) => h("span", { class: "name", title: text }, text);
const podUrl = (id) => `#pod=${encodeURIComponent(id)}`;
const podLink = (id) => h("a", { class: "name", title: id, href: podUrl(id) }, id);
const pill = (state) => h("span", { class: `pill ${state}` }, state);
const modelOf = (pod) => pod.names[0] ?? pod.model;

function byPath(figures, names) {
  const paths = Object.keys(names).filter((path) => figures[path]);
  return paths.map((path) => `${count(Math.round(figures[path]))} from ${names[path]}`).join("; ");
}

export function tiles({ focus, problems, state }) {
  const tile = (id, title, figure, ...rest) =>
    h("div", { class: "card", id }, h("h2", {}, title), h("p", { class: "figure" }, figure), h("div", { class: "muted" }, rest));
  const shares = ["hbm", "external"].map((tier) => [tier, focus[tier].hit_tokens / focus.prompt_tokens]);
  const { exact, requests } = focus.predictions;
  return [
    tile("hit-rate", "Hit rate", percent(focus.cached_tokens, focus.prompt_tokens), bar(shares), `${count(focus.cached_tokens)} of ${count(focus.prompt_tokens)} tokens`),
    tile("saved", "Prefill time saved", focus.prefill_saved_s ? duration(focus.prefill_saved_s) : "–", `over ${count(focus.requests)} requests`, h("br"), requests > 0 && `${percent(exact, requests, 1)} predicted exactly`),
    tile("ttft", "Mean time to first token", duration(focus.ttft_s.mean), focus.requests > 0 && [`median about ${duration(focus.ttft_s.p50)}`, h("br"), `P90 about ${duration(focus.ttft_s.p90)}`]),
    tile("problem-count", "Problems", h("span", { class: problems.length ? "bad" : "good" }, problems.length ? count(problems.length) : "None"), problems.length ? `The cluster is ${state}.` : "Every pod is ready."),
  ];
}

export function problems({ problems, notes }) {
  const items = [...problems.map((text) => h("li", {}, text)), ...notes.map((text) => h("li", { class: "muted" }, text))];
  return items.length > 0 && h("ul", { class: "card problems", tabindex: 0, "aria-label": "Problems and notes" }, items);
}

const tierColumns = (tier, title) => [
  { title: `${title} hit rate`, number: true, sort: (pod) => rate(pod[tier]), cell: (pod) => [percent(pod[tier].hit_tokens, pod[tier].query_tokens), bar([[tier, rate(pod[tier])]])] },
  { title: "hit/query", number: true, cell: (pod) => h("span", { class: "muted" }, `${pod[tier].hit_tokens}/${pod[tier].query_tokens}`) },
];
const POD_COLUMNS = [
  { title: "Pod", sort: (pod) => pod.id, cell: (pod) => podLink(pod.id) },
  { title: "Model", sort: modelOf, cell: (pod) => name(modelOf(pod)) },
  { title: "Device", sort: (pod) => pod.device, cell: (pod) => h("span", { title: `${pod.hardware} on ${pod.node}` }, pod.device) },
  { title: "State", sort: (pod) => pod.state, cell: (pod) => pill(pod.state) },
  { title: "Requests", number: true, sort: (pod) => pod.in_flight, cell: (pod) => count(pod.in_flight) },
  { title: "Queued", number: true, sort: (pod) => pod.queued_tokens, cell: (pod) => short(pod.queued_tokens) },
  { title: "Cache fill", number: true, sort: (pod) => pod.cache_fill, cell: (pod) => [percent(pod.cache_fill, 1, 0), bar([["plain", pod.cache_fill]])] },
  ...tierColumns("hbm", "HBM"),
  ...tierColumns("external", "External"),
];

export function pods({ pods }, filter, order) {
  const shown = pods.filter((pod) => [pod.id, modelOf(pod), pod.device, pod.node, pod.state].join(" ").toLowerCase().includes(filter.toLowerCase()));
  if (!shown.length) return empty(pods.length ? "No pod fits the filter." : "No pod has started yet.");
  const key = POD_COLUMNS.find(({ title }) => title === order.title).sort;
  shown.sort((a, b) => (order.down ? -1 : 1) * (typeof key(a) === "string" ? key(a).localeCompare(key(b)) : key(a) - key(b)));
  return table(POD_COLUMNS, shown, order);
}

// A fleet too large for the table to show at once, with its coldest pods first. The table gives the same by keyboard.
export function map({ pods }) {
  const hits = (pod) => pod.cached_tokens / pod.prompt_tokens || 0;
  const column = (pod) => {
    const height = pod.state === "ready" ? 100 * hits(pod) : 100;
    const fill = h("rect", { class: `hbm ${pod.state}`, y: `${100 - height}%`, width: "100%", height: `${height}%` });
    const link = { href: podUrl(pod.id), tabindex: -1, title: `${pod.id}: ${percent(hits(pod))}, ${pod.state}` };
    return h("a", link, h("svg", {}, h("rect", { width: "100%", height: "100%" }), fill));
  };
  const caption = h("p", { class: "muted" }, "Every pod's hit rate, from the lowest");
  return pods.length > ROWS_IN_VIEW && [h("div", {}, pods.toSorted((a, b) => hits(a) - hits(b)).map(column)), caption];
}

export function heading(id, pod) {
  const rank = Number.isInteger(pod?.rank) ? `, rank ${pod.rank} of the pod ${pod.pod}` : "";
  const facts = pod ? `${modelOf(pod)} on ${pod.hardware || pod.device}, node ${pod.node}, process ${pod.pid}${rank}` : "This pod is gone, or never was.";
  return [h("a", { href: "#" }, "← All pods"), h("h1", { tabindex: -1 }, id, " ", pod && pill(pod.state)), h("p", { class: "muted" }, facts)];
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

export function charts({ series, now }) {
  const tiers = (divisor) => [["hbm", "HBM"], ["external", "External"]].map(([kind, name]) => ({ kind, name, value: (point) => point[kind] / divisor(point) }));
  const seconds = (point) => Math.max(point.end - point.start, 1);
  const computed = { kind: "plain", name: "Computed", value: (point) => (point.prompt - point.hbm - point.external) / seconds(point) };
  return [
    chart("Hit rate", series, now, tiers((point) => point.prompt), (value) => percent(value, 1, 0), 1),
    chart("Tokens/s", series, now, [...tiers(seconds), computed], short),
    chart("Time to first token", series, now, [{ kind: "line", name: "Mean", value: (point) => point.ttft_s }], duration),
  ];
}

function reasonTable(computed, labels) {
  const rows = Object.entries(computed).sort((a, b) => b[1] - a[1]);
  const total = rows.reduce((sum, [, tokens]) => sum + tokens, 0);
  const columns = [
    { title: "Reason", cell: ([reason, tokens]) => h("span", { class: `key ${reason} ${tokens ? "" : "muted"}` }, labels[reason]) },
    { title: "Tokens", number: true, cell: ([, tokens]) => count(tokens) },
    { title: "Share", number: true, cell: ([, tokens]) => percent(tokens, total, 1) },
  ];
  return total > 0 && [bar(rows.map(([reason, tokens]) => [reason, tokens / total])), table(columns, rows)];
}

export function reasons({ focus, labels }) {
  const total = h("span", { class: "muted" }, `${count(focus.prompt_tokens - focus.cached_tokens)} in all`);
  return [h("div", { class: "row" }, h("h2", {}, "Why tokens were computed"), total), reasonTable(focus.computed, labels) || empty("No prompt in this window.")];
}

export function advice({ advice, focus }) {
  const item = ({ title, tokens, action, setting }) =>
    h("div", { class: "advice" },
      h("div", { class: "row" }, h("h3", {}, title), h("span", { class: "muted" }, `${count(tokens)} tokens`)),
      h("p", { class: "muted" }, action),
      setting && h("p", {}, h("code", {}, setting)));
  const nothing = focus.requests ? "Nothing. What was computed was new, or too little to matter." : "Advice comes with traffic.";
  return [h("h2", {}, "What to change"), advice.length ? advice.map(item) : empty(nothing)];
}

export function recent({ recent, labels }) {
  const actual = (each) => (each.hit_tokens === each.predicted_tokens ? count(each.hit_tokens) : h("span", { class: "bad" }, `≠ ${count(each.hit_tokens)}`));
  const columns = [
    { title: "Time", cell: (each) => clock(each.at) },
    { title: "Pod", cell: (each) => podLink(each.pod) },
    { title: "Reason", cell: (each) => each.reason },
    { title: "Prompt", number: true, cell: (each) => count(each.prompt_tokens) },
    { title: "Predicted hit", number: true, cell: (each) => count(each.predicted_tokens) },
    { title: "Actual hit", number: true, cell: actual },
    { title: "First token", number: true, cell: (each) => duration(each.ttft_s) },
    { title: "Most of the rest", cell: (each) => each.miss && h("span", { class: `key ${each.miss}` }, labels[each.miss]) },
  ];
  return recent.length ? table(columns, recent) : empty(`No request yet. Point a client at ${new URL("v1", location.href)}.`);
}

export function explanation(answer, labels) {
  const columns = [
    { title: "Pod", cell: (pod) => podLink(pod.id) },
    { title: "Hit", number: true, cell: (pod) => count(pod.hit_tokens) },
    { title: "On the device", number: true, cell: (pod) => count(pod.local_tokens) },
    { title: "Limiting group", cell: (pod) => KINDS[pod.limiting_group] ?? "None" },
    { title: "Queued", number: true, cell: (pod) => count(pod.queued_tokens) },
    { title: "Cost", number: true, cell: (pod) => duration(pod.cost_s) },
  ];
  const restored = byPath(answer.pods[0].restored_tokens, { ...PATHS, peer: answer.sources.join(", ") });
  return [
    h("p", {}, `It would go to ${answer.pod} (${answer.reason}), with ${count(answer.predicted_tokens)} of ${count(answer.prompt_tokens)} tokens hit.`),
    restored !== "" && h("p", { class: "muted" }, `Restored: ${restored}`),
    h("div", { class: "scroll short" }, table(columns, answer.pods)),
    answer.left_out.length > 0 && h("p", { class: "muted" }, `Context too short: ${answer.left_out.join(", ")}`),
    reasonTable(answer.computed, labels),
  ];
}
