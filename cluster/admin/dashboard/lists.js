// Service, usage, pins, events and requests.

import { linkTo } from "./choice.js";
import { clock, count, duration, empty, h, moment, percent, prose, table } from "./dom.js";
import { name, podLink, unavailable } from "./words.js";

const scrolling = (label, content) => h("div", { class: "scroll short", tabindex: 0, role: "region", "aria-label": label }, content);
const tokens = (title, field) => ({ title, number: true, cell: (row) => (row[field] === null ? "–" : count(row[field])) });
const seconds = (title, field) => ({ title, number: true, cell: (row) => duration(row[field]) });
const trouble = (title, field) => ({ title, number: true, cell: (row) => h("span", { class: row[field] ? "bad" : "muted" }, count(row[field])) });
const spread = (title, field) => [
  { title: `${title}, median`, number: true, wide: true, cell: (row) => duration(row[field].p50) },
  { title: `${title}, P90`, number: true, cell: (row) => duration(row[field].p90) },
];

function service(view, { pod }) {
  if (pod) return null;
  const columns = [
    { title: "Tenant", cell: (row) => name(row.tenant) },
    { title: "Class", cell: (row) => row.class },
    { title: "Model", cell: (row) => name(row.model) },
    tokens("Requests", "requests"),
    trouble("Errors", "errors"),
    trouble("Invalid", "invalid"),
    trouble("Refused", "refusals"),
    ...spread("First token", "ttft_s"),
    ...spread("Between tokens", "token_gap_s"),
    tokens("Preemptions", "preemptions"),
    tokens("Retries", "retries"),
  ];
  const rows = !view.service ? unavailable(view) : view.service.length ? scrolling("Service", table(columns, view.service)) : empty("No request in this window.");
  const recomputed = view.totals?.preemptions > 0 && h("span", { class: "muted" }, `${count(view.totals.recomputed_tokens)} tokens were computed again after preemptions`);
  return [h("div", { class: "row" }, h("h2", {}, "Service by tenant, class and model"), recomputed), rows];
}

function usage(view, { pod }) {
  const columns = [
    { title: "Tenant", cell: (row) => name(row.tenant) },
    { title: "Model", cell: (row) => name(row.model) },
    tokens("Requests", "requests"),
    tokens("Prompt tokens", "prompt_tokens"),
    tokens("Cached", "cached_tokens"),
    tokens("Output", "output_tokens"),
  ];
  const rows = !view.usage ? unavailable(view) : view.usage.length ? scrolling("Usage", table(columns, view.usage)) : empty("No usage in this window.");
  return !pod && [h("h2", {}, "Usage by tenant"), rows];
}

function pins({ pins }, { pod }) {
  const shown = pins.filter((pin) => !pod || pin.pods.includes(pod));
  const columns = [
    { title: "Pin", cell: (pin) => pin.id },
    { title: "Tenant", cell: (pin) => name(pin.tenant) },
    tokens("Tokens", "prompt_tokens"),
    { title: "Share of a pod's cache", number: true, cell: (pin) => (pin.share === null ? "–" : percent(pin.share, 1, 1)) },
    { title: "Pods that hold it", number: true, cell: (pin) => `${pin.pods.length} of ${pin.pods.length + pin.pending.length + pin.over_budget.length}` },
  ];
  return shown.length > 0 && [h("h2", {}, "Pinned prompts"), scrolling("Pins", table(columns, shown))];
}

function events(view) {
  const columns = [
    { title: "Time", cell: (event) => moment(event.at) },
    { title: "Pod", cell: (event) => event.pod && podLink(event.pod) },
    { title: "Event", cell: (event) => h("span", { class: `text ${["died", "lost", "proxy_restarted"].includes(event.kind) ? "bad" : ""}` }, prose(event.message)) },
  ];
  const rows = !view.events ? unavailable(view) : view.events.length ? scrolling("Events", table(columns, view.events)) : empty("No event in this window.");
  return [h("h2", {}, "Events"), rows];
}

function recent(view, { request, window, pod }) {
  if (!view.recent) return unavailable(view);
  const actual = ({ cached_tokens: hit, predicted_tokens: predicted }) =>
    hit === null ? "–" : hit === predicted ? count(hit) : h("span", { class: "bad" }, `≠ ${count(hit)}`);
  const columns = [
    { title: "Time", cell: (each) => clock(each.at) },
    { title: "Request", cell: (each) => h("a", { class: "name", title: each.request_id, href: linkTo({ request: each.request_id }) }, each.request_id) },
    { title: "Status", cell: (each) => h("span", { class: each.error ? "bad" : null }, String(each.status)) },
    { title: "Tenant", cell: (each) => each.tenant && name(each.tenant) },
    { title: "Class", cell: (each) => each.class },
    { title: "User", cell: (each) => each.user && name(each.user) },
    { title: "Model", cell: (each) => each.model && name(each.model) },
    { title: "Pod", cell: (each) => each.pod && podLink(each.pod) },
    { title: "Reason", cell: (each) => each.reason },
    tokens("Prompt", "prompt_tokens"),
    tokens("Predicted hit", "predicted_tokens"),
    { title: "Actual hit", number: true, cell: actual },
    tokens("Output", "output_tokens"),
    seconds("First token", "ttft_s"),
    seconds("Between tokens", "token_gap_s"),
    tokens("Preemptions", "preemptions"),
    tokens("Retries", "retries"),
    seconds("Queue", "queue_s"),
    seconds("Prefill", "prefill_s"),
    seconds("Decode", "decode_s"),
    { title: "Most of the rest", cell: (each) => each.miss && h("span", { class: `key ${each.miss}` }, view.labels[each.miss]) },
    { title: "Error", cell: (each) => each.error && prose(each.error) },
    { title: "Trace", cell: (each) => each.trace_id },
  ];
  if (view.recent.length) return table(columns, view.recent);
  if (request.trim()) return empty("None of the last 10,000 requests has this id.");
  if (view.focus?.requests) return empty("These requests are no longer among the last 10,000.");
  if (window !== "0" || pod) return empty("No request in this window.");
  return empty(`No request yet. Point a client at ${new URL("v1", location.href)}.`);
}

export const PARTS = { service, usage, pins, events, recent };
