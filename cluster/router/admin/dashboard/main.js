// Polls the cluster, and holds what the reader has chosen.

import { clock, h, show } from "./dom.js";
import * as views from "./views.js";

const EVERY_MS = 2000, TIMEOUT_MS = 8000;
const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const chosenPod = () => new URLSearchParams(location.hash.slice(1)).get("pod") ?? "";
let data, readAt, timer, turn = 0, order = { title: "Pod", down: false };

async function ask(path, body) {
  // A header holds bytes, so the key goes as its UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.adminKey ?? ""));
  const options = { method: body ? "POST" : "GET", body, headers: key ? { authorization: `Bearer ${key}` } : {} };
  const reply = await fetch(`warmpod/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.ok) return reply.json();
  const message = (await reply.json().catch(() => null))?.error?.message ?? `The answer was ${reply.status}.`;
  throw Object.assign(new Error(message), { needsKey: [401, 403].includes(reply.status) });
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn, query = new URLSearchParams({ window: document.querySelector("#window :checked").value, pod: chosenPod() });
  const answer = await ask(`overview?${query}`).catch((error) => error);
  if (mine !== turn) return;
  const failed = answer instanceof Error;
  $("login").hidden = !answer.needsKey;
  $("banner").hidden = !failed || answer.needsKey;
  main.classList.toggle("stale", failed);
  if (answer.needsKey) return askForKey();
  if (failed) {
    setState("disconnected");
    show($("banner"), `The cluster does not answer. Trying again.${data ? ` These figures are from ${clock(readAt)}.` : ""}`);
  } else {
    [data, readAt] = [answer, Date.now() / 1000];
    draw();
  }
  timer = setTimeout(refresh, EVERY_MS);
}

function askForKey() {
  main.hidden = true;
  setState("locked");
  show($("login-note"), sessionStorage.adminKey ? "That is not the admin key." : "It is kept in this tab only.");
  $("key").select();
}

function setState(state) {
  $("state").className = `pill ${state}`;
  show($("state"), state);
}

function draw() {
  const id = chosenPod(), pod = data.pods.find((each) => each.id === id);
  main.hidden = false;
  $("fleet").hidden = Boolean(id);
  document.title = `${id || data.name} · warmpod`;
  setState(data.state);
  show($("cluster"), data.name);
  show($("heading"), id ? views.heading(id, pod) : null);
  show($("cache"), pod && views.cache(pod));
  const whole = data.pods.filter((each) => !each.rank); // a data-parallel pod has a row for each rank
  show($("pod-count"), `${whole.filter((each) => each.state === "ready").length} of ${whole.length} ready`);
  show($("pods"), views.pods(data, $("filter").value, order));
  for (const part of ["tiles", "problems", "map", "charts", "reasons", "advice", "recent"]) show($(part), views[part](data));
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
  const explained = ask("explain", $("body").value).then((answer) => views.explanation(answer, data.labels));
  show($("explanation"), await explained.catch((error) => h("p", { class: "bad" }, error.message)));
});
$("window").addEventListener("change", refresh);
$("filter").addEventListener("input", draw);
$("pods").addEventListener("click", ({ target: { dataset: { sort: title } } }) => {
  if (!title) return;
  order = { title, down: order.title === title && !order.down };
  draw();
});
$("theme").addEventListener("click", () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = dark ? "light" : "dark";
});
addEventListener("hashchange", async () => {
  await refresh();
  (document.querySelector("#heading h1") ?? $("filter")).focus();
});
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
refresh();
