// The list of requests: the latest, those with an error, or those that a search finds.

import { clock, count, duration, empty, h, prose, table } from "./dom.js";
import { name, pill, podLink, requestLink, tokens, unavailable } from "./words.js";

const seconds = (title, field) => ({ title, number: true, cell: (row) => duration(row[field]) });

function status(request) {
  if (!request.status) return pill(request.pod ? "running" : "waiting");
  return h("span", { class: request.error ? "bad" : null }, String(request.status));
}

function actualHit({ cached_tokens: hit, predicted_tokens: predicted }) {
  if (hit == null) return "–";
  return hit === predicted ? count(hit) : h("span", { class: "bad" }, `≠ ${count(hit)}`);
}

function columnsFor(requests, labels) {
  const any = (field) => requests.some((each) => each[field]);
  const columns = [
    { title: "Time", wide: true, cell: (each) => each.status && clock(each.at) },
    { title: "Request", cell: (each) => requestLink(each.request_id) },
    { title: "Status", cell: status },
    seconds("Total", "total_s"),
    any("error") && { title: "Error", cell: (each) => each.error && h("span", { class: "text" }, prose(each.error)) },
    { title: "Tenant", cell: (each) => each.tenant && name(each.tenant) },
    { title: "Class", cell: (each) => each.class },
    { title: "Pod", cell: (each) => each.pod && podLink(each.pod) },
    tokens("Prompt", "prompt_tokens"),
    tokens("Predicted hit", "predicted_tokens"),
    { title: "Actual hit", number: true, cell: actualHit },
    tokens("Output", "output_tokens"),
    seconds("Queue", "queue_s"),
    any("retry_s") && seconds("On failed pods", "retry_s"),
    seconds("Prefill", "prefill_s"),
    seconds("Decode", "decode_s"),
    seconds("First token", "ttft_s"),
    seconds("Between tokens", "token_gap_s"),
    any("preemptions") && tokens("Preemptions", "preemptions"),
    any("retries") && tokens("Retries", "retries"),
    any("user") && { title: "User", cell: (each) => each.user && name(each.user) },
    { title: "Model", cell: (each) => each.model && name(each.model) },
    { title: "Reason", cell: (each) => each.reason },
    { title: "Most of the rest", cell: (each) => each.miss && h("span", { class: `key ${each.miss}` }, labels[each.miss]) },
    any("trace_id") && { title: "Trace", cell: (each) => each.trace_id },
  ];
  return columns.filter(Boolean);
}

export function recent(view, { request, errors, window, pod }) {
  if (!view.recent) return unavailable(view);
  const requests = [...(view.running ?? []), ...view.recent];
  if (requests.length) return table(columnsFor(requests, view.labels), requests);
  if (request.trim()) return empty("No running request has an id that begins so, and none of the last 10,000.");
  if (errors) return empty("Of the last 10,000 requests, none in this window has an error.");
  if (view.focus?.requests) return empty("These requests are no longer among the last 10,000.");
  if (window !== "0" || pod) return empty("No request in this window.");
  return empty(`No request yet. Point a client at ${new URL("v1", location.href)}.`);
}
