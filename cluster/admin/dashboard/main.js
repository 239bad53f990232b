// Polls the cluster, and draws its answer only under the choice that it was asked for.

import { chosen, linkTo, query } from "./choice.js";
import { clock, h, prose, show } from "./dom.js";
import * as lists from "./lists.js";
import * as pods from "./pods.js";
import { recent } from "./requests.js";
import * as views from "./views.js";
import { DEFAULT_TENANT } from "./words.js";

const EVERY_MS = 2000, TIMEOUT_MS = 8000;
const PARTS = { ...views.PARTS, ...lists.PARTS, recent, map: pods.map };
const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
let data, askedFor, readAt, timer, failed = false, turn = 0, shownPod = chosen().pod;

async function ask(path, body) {
  // A header holds bytes, so the key goes as its UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.adminKey ?? ""));
  const options = { method: body ? "POST" : "GET", body, headers: key ? { authorization: `Bearer ${key}` } : {} };
  const reply = await fetch(`warmpod/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Error("The cluster does not answer.");
  });
  if (reply.ok) return reply.json();
  const message = (await reply.json().catch(() => null))?.error?.message ?? `The answer was ${reply.status}.`;
  throw Object.assign(new Error(message), { needsKey: [401, 403].includes(reply.status) });
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn, asked = query();
  const answer = await ask(`overview?${asked}`).catch((error) => error);
  if (mine !== turn) return;
  $("login").hidden = !answer.needsKey;
  if (answer.needsKey) return askForKey();
  failed = answer instanceof Error;
  if (!failed) [data, askedFor, readAt] = [answer, asked, Date.now() / 1000];
  draw();
  timer = setTimeout(refresh, EVERY_MS);
}

function askForKey() {
  [data, askedFor] = [];
  main.hidden = $("banner").hidden = $("sign-out").hidden = true;
  setState("locked");
  show($("login-note"), sessionStorage.adminKey ? "That is not the admin key, nor the view key." : "It is kept in this tab only.");
  $("key").select();
}

function setState(state) {
  $("state").className = `pill ${state}`;
  show($("state"), state);
}

function draw() {
  const choice = chosen(), fits = askedFor === query();
  document.querySelector(`#window [value="${choice.window}"]`).checked = true;
  for (const id of ["filter", "request"]) if ($(id).value !== choice[id]) $(id).value = choice[id];
  $("errors").checked = Boolean(choice.errors);
  $("home").href = linkTo({ pod: "" });
  $("banner").hidden = !failed;
  show($("banner"), `The cluster does not answer. Trying again.${fits ? ` These figures are from ${clock(readAt)}.` : ""}`);
  if (failed) setState("disconnected");
  if (!data) return;
  if (!failed) setState(data.state);
  const view = fits ? data : views.withoutFigures(data, failed);
  const pod = view.pods.find((each) => each.id === choice.pod);
  main.hidden = false;
  main.classList.toggle("stale", failed);
  $("sign-out").hidden = !sessionStorage.adminKey;
  $("fleet").hidden = Boolean(choice.pod);
  document.title = `${choice.pod || view.name} · warmpod`;
  show($("cluster"), view.name);
  show($("heading"), choice.pod ? pods.heading(choice.pod, pod, view) : null);
  show($("cache"), pod && pods.cache(pod));
  show($("pod-count"), pods.tally(view));
  show($("pods"), pods.list(view, choice));
  for (const [part, make] of Object.entries(PARTS)) show($(part), make(view, choice));
  offerTenants(Object.keys(view.tenants));
}

function offerTenants(tenants) {
  const names = [...new Set([DEFAULT_TENANT, ...tenants])], selected = $("tenant").value;
  show($("tenant"), names.map((name) => h("option", { value: name }, name)));
  if (names.includes(selected) && $("tenant").value !== selected) $("tenant").value = selected;
}

// Typing leaves no entry in the history, and a click leaves one.
function choose(changes, { typed = false } = {}) {
  history[typed ? "replaceState" : "pushState"](null, "", linkTo(changes));
  follow();
}

function follow() {
  draw();
  if (chosen().pod !== shownPod) (document.querySelector("#heading h1") ?? $("filter")).focus();
  shownPod = chosen().pod;
  if (askedFor !== query()) refresh();
}

function onSubmit(id, handle) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

onSubmit("login", () => {
  sessionStorage.adminKey = $("key").value.trim();
  refresh();
});
onSubmit("explain", async () => {
  const explained = ask(`explain?${new URLSearchParams({ tenant: $("tenant").value })}`, $("body").value).then((answer) => views.explanation(answer, data.labels));
  const refusal = (error) => (error.needsKey ? "Explaining a request needs the admin key." : prose(error.message));
  show($("explanation"), await explained.catch((error) => h("p", { class: "bad" }, refusal(error))));
});
$("sign-out").addEventListener("click", () => {
  delete sessionStorage.adminKey;
  location.reload();
});
$("window").addEventListener("change", ({ target }) => choose({ window: target.value }));
for (const id of ["filter", "request"]) $(id).addEventListener("input", () => choose({ [id]: $(id).value }, { typed: true }));
$("errors").addEventListener("change", ({ target }) => choose({ errors: target.checked ? "1" : "" }));
// These links change the list of requests, which is far below them.
for (const id of ["tiles", "advice"]) $(id).addEventListener("click", ({ target }) => target.closest("a") && $("requests").scrollIntoView());
$("pods").addEventListener("click", ({ target: { dataset: { sort } } }) => {
  if (sort) choose({ sort, down: chosen().sort === sort && !chosen().down ? "1" : "" });
});
$("theme").addEventListener("click", () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = dark ? "light" : "dark";
});
addEventListener("hashchange", follow);
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
follow();
