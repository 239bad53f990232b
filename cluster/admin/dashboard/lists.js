// Service, usage, pins and events.

import { count, duration, empty, h, moment, percent, prose, table } from "./dom.js";
import { name, podLink, tokens, unavailable } from "./words.js";

const scrolling = (label, content) => h("div", { class: "scroll short", tabindex: 0, role: "region", "aria-label": label }, content);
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

export const PARTS = { service, usage, pins, events };
