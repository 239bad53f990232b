// The figures of the cluster or of one pod, from the body of /warmpod/overview.

import { bar, chart } from "./charts.js";
import { linkTo } from "./choice.js";
import { count, duration, empty, h, moment, percent, prose, short, table } from "./dom.js";
import { byPath, DEFAULT_TENANT, KINDS, missing, PATHS, podLink, requestLink, unavailable } from "./words.js";

const OF_THE_CHOICE = ["now", "since", "focus", "totals", "gone", "usage", "service", "outcomes", "series", "recent", "running", "advice", "events"];
const HOUR_S = 3600;

// For an answer that was asked for under another window, pod or request.
export function withoutFigures(data, failed) {
  const absence = failed ? "Unavailable while the cluster does not answer." : "Loading…";
  const pods = data.pods.map((pod) => ({ ...pod, requests: null }));
  return { ...data, ...Object.fromEntries(OF_THE_CHOICE.map((name) => [name, null])), pods, absence };
}

function span(view, { window }) {
  if (!view.focus) return missing(view);
  if (window === "0") return "The figures are for all time, and the charts for the last hour.";
  const shorter = view.now - view.since < window ? ", since there is no earlier sample" : "";
  return `The figures and charts are from ${moment(view.since)} on${shorter}.`;
}

function tile(id, title, figure, ...rest) {
  return h("div", { class: "card", id }, h("h2", {}, title), h("p", { class: "figure" }, figure), h("div", { class: "muted" }, rest));
}

function failures(outcomes) {
  const title = "Failed requests";
  if (!outcomes) return tile("failures", title, "–", "Unavailable");
  const { error = 0, invalid = 0, refused = 0 } = outcomes;
  const failed = error + invalid + refused;
  if (!failed) return tile("failures", title, "0");
  const kinds = [[error, error === 1 ? "error" : "errors"], [invalid, "invalid"], [refused, "refused"]].filter(([requests]) => requests);
  const link = h("a", { href: linkTo({ errors: "1", request: "" }) }, "List them");
  return tile("failures", title, h("span", { class: "bad" }, count(failed)), kinds.map(([requests, kind]) => `${count(requests)} ${kind}`).join(", "), h("br"), link);
}

function tiles({ focus, outcomes, problems, state }, { pod }) {
  const failed = !pod && failures(outcomes);
  const trouble = tile("problem-count", "The cluster's problems now", h("span", { class: problems.length ? "bad" : "good" }, problems.length ? count(problems.length) : "None"), `The cluster is ${state}.`);
  if (!focus) {
    const titles = { "hit-rate": "Hit rate", saved: "Prefill time saved", ttft: "Mean time to first token" };
    return [Object.entries(titles).map(([id, title]) => tile(id, title, "–", "Unavailable")), failed, trouble];
  }
  const shares = ["hbm", "external"].map((tier) => [tier, focus[tier].hit_tokens / focus.prompt_tokens]);
  const { exact, requests } = focus.predictions;
  return [
    tile("hit-rate", "Hit rate", percent(focus.cached_tokens, focus.prompt_tokens), bar(shares), `${count(focus.cached_tokens)} of ${count(focus.prompt_tokens)} tokens`),
    tile("saved", "Prefill time saved", focus.prefill_saved_s ? duration(focus.prefill_saved_s) : "–", `over ${count(focus.requests)} requests`, h("br"), requests > 0 && `${percent(exact, requests, 1)} predicted exactly`),
    tile("ttft", "Mean time to first token", duration(focus.ttft_s.mean), focus.requests > 0 && [`median about ${duration(focus.ttft_s.p50)}`, h("br"), `P90 about ${duration(focus.ttft_s.p90)}`]),
    failed,
    trouble,
  ];
}

function problems({ problems, notes }) {
  const items = [...problems.map((text) => h("li", {}, prose(text))), ...notes.map((text) => h("li", { class: "muted" }, prose(text)))];
  return items.length > 0 && h("ul", { class: "card problems", tabindex: 0, "aria-label": "Problems and notes" }, items);
}

function charts(view, { window }) {
  if (!view.series) return h("div", { class: "card" }, unavailable(view));
  const period = { points: view.series, now: view.now, span: Number(window) || HOUR_S, zooms: window === "0" };
  const tiers = (divisor) => [["hbm", "HBM"], ["external", "External"]].map(([kind, name]) => ({ kind, name, value: (point) => point[kind] / divisor(point) }));
  const seconds = (point) => Math.max(point.end - point.start, 1);
  const computed = { kind: "plain", name: "Computed", value: (point) => (point.prompt - point.hbm - point.external) / seconds(point) };
  return [
    chart("Hit rate", period, tiers((point) => point.prompt), (value) => percent(value, 1, 0), 1),
    chart("Tokens/s", period, [...tiers(seconds), computed], short),
    chart("Time to first token", period, [{ kind: "line", name: "Mean", value: (point) => point.ttft_s }], duration),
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

function reasons(view) {
  const { focus, labels } = view;
  const total = focus && h("span", { class: "muted" }, `${count(focus.prompt_tokens - focus.cached_tokens)} in all`);
  const rows = focus ? reasonTable(focus.computed, labels) || empty("No prompt in this window.") : unavailable(view);
  return [h("div", { class: "row" }, h("h2", {}, "Why tokens were computed"), total), rows];
}

function remedy({ title, tokens, action, setting, tenants = [], example }) {
  const isShared = tenants.some(({ tenant }) => tenant !== DEFAULT_TENANT);
  const byTenant = tenants.map((each) => `${each.tenant} (${count(each.tokens)})`).join(", ");
  const owner = example && example.tenant !== DEFAULT_TENANT && ` of ${example.tenant}`;
  return h("div", { class: "advice" },
    h("div", { class: "row" }, h("h3", {}, title), tokens && h("span", { class: "muted" }, `${count(tokens)} tokens`)),
    h("p", { class: "muted" }, prose(action)),
    setting && h("p", {}, h("code", {}, setting)),
    isShared && h("p", {}, `Tenants that lost the most tokens: ${byTenant}`),
    example && h("p", {}, "The request ", requestLink(example.request_id), owner, ` lost ${count(example.tokens)}.`));
}

function advice(view) {
  const { advice, focus } = view, heading = h("h2", {}, "What to change");
  if (!focus) return [heading, unavailable(view)];
  if (!focus.requests) return [heading, empty("Advice comes with traffic.")];
  if (!advice) return [heading, empty("Advice is given only for running pods.")];
  return [heading, advice.length ? advice.map(remedy) : empty("Nothing. What was computed was new, or too little to matter.")];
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
  const cache = answer.tenant === DEFAULT_TENANT ? "the default tenant's cache" : `the cache of the tenant ${answer.tenant}`;
  return [
    h("p", {}, `This looks in ${cache}.`),
    h("p", {}, `It would go to ${answer.pod} (${answer.reason}), with ${count(answer.predicted_tokens)} of ${count(answer.prompt_tokens)} tokens hit.`),
    answer.prefill_pod && h("p", {}, `${answer.prefill_pod} would compute the prompt first.`),
    restored !== "" && h("p", { class: "muted" }, `Restored: ${restored}`),
    h("div", { class: "scroll short" }, table(columns, answer.pods)),
    answer.left_out.length > 0 && h("p", { class: "muted" }, `Context too short: ${answer.left_out.join(", ")}`),
    reasonTable(answer.computed, labels),
    answer.habit && remedy(answer.habit),
  ];
}

export const PARTS = { span, tiles, problems, charts, reasons, advice };
