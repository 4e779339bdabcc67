// The pages are drawn by the server. This sends answers and actions, and keeps the tab current.
"use strict";

const POLL_MS = 2000;
const NOTICE_KEY = "wf-notice";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function say(text, isError = false) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  notice.className = isError ? "error" : "note";
  notice.hidden = false;
}

function reloadSaying(text) {
  sessionStorage.setItem(NOTICE_KEY, text);
  location.reload();
}

async function post(url, body) {
  const response = await fetch(url, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply.detail ?? `The server said ${response.status}.`);
  return reply;
}

function confirmed(text) {
  const dialog = document.getElementById("confirm");
  document.getElementById("confirm-text").textContent = text;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

async function act({ dataset }) {
  const items = dataset.item ? [dataset.item] : all("[name=item]:checked").map((box) => box.value);
  if ("items" in dataset && !items.length) throw new Error("Tick the items to restart first.");
  const isAboutItems = "items" in dataset || "item" in dataset;
  const body = isAboutItems ? { items } : {};
  const cost = dataset.estimate ? ` ${(await post(dataset.estimate, body)).detail}` : "";
  if (await confirmed(dataset.confirm + cost)) reloadSaying((await post(dataset.post, body)).detail);
}

async function raiseMaxCost(form) {
  const body = { max_cost: form.elements.max_cost.valueAsNumber };
  reloadSaying((await post(form.dataset.maxCost, body)).detail);
}

function valueOf({ dataset, checked, value }) {
  if (dataset.kind === "boolean") return checked;
  if (value === "") return undefined;
  if (dataset.kind === "text") return value;
  try {
    return JSON.parse(value);
  } catch {
    return dataset.kind === "json" ? value : Number(value);
  }
}

const hasDrafts = (form) => Boolean(form.querySelector("[data-draft]"));

// One chosen question fills the form with its draft. What a person has changed stays.
function fillDraft(form) {
  const chosen = all("[name=question]:checked", form);
  const draft = chosen.length === 1 ? JSON.parse(chosen[0].dataset.draft) : {};
  for (const input of all("[data-field]:not([data-changed])", form)) {
    const { field, kind } = input.dataset;
    const value = draft[field];
    if (kind === "boolean") input.checked = value === true;
    else if (value === undefined || value === null) input.value = "";
    else if (kind === "choice") input.value = optionFor(input, value);
    else input.value = kind === "text" ? value : JSON.stringify(value);
  }
}

function optionFor(select, value) {
  const isIt = (option) => option.value !== "" && JSON.parse(option.value) === value;
  return [...select.options].find(isIt)?.value ?? "";
}

// Emptying a field of a draft is a change too, so it must not be left out of the answer.
function changeOf(input) {
  return valueOf(input) ?? (input.dataset.kind === "text" ? "" : null);
}

function payloadOf(form) {
  if (hasDrafts(form)) {
    const changed = all("[data-field][data-changed]", form);
    return Object.fromEntries(changed.map((input) => [input.dataset.field, changeOf(input)]));
  }
  const fields = all("[data-field]", form).map((input) => [input.dataset.field, valueOf(input)]);
  const isWhole = fields.length === 1 && fields[0][0] === "";
  return isWhole ? (fields[0][1] ?? {}) : Object.fromEntries(fields);
}

// Each task takes its answers all or none. The form may hold questions of several tasks.
async function answer(form, outcome) {
  const chosen = all("[name=question]:checked", form);
  if (!chosen.length) throw new Error("Tick the questions to answer first.");
  const payload = payloadOf(form);
  let note = null;
  for (const url of new Set(chosen.map((box) => box.dataset.url))) {
    const boxes = chosen.filter((box) => box.dataset.url === url);
    const answers = boxes.map((box) => ({ interrupt_id: box.value, outcome, payload }));
    note = (await post(url, { answers })).note ?? note;
    for (const box of boxes) box.closest("tr").remove();
  }
  const done = `Answered ${chosen.length} ${chosen.length === 1 ? "question" : "questions"}.`;
  reloadSaying(note ? `${done} ${note}` : done);
}

function showChosen() {
  for (const form of all("[data-answers]")) {
    const label = form.querySelector("[data-chosen]");
    if (label) label.textContent = `${all("[name=question]:checked", form).length} chosen`;
    if (hasDrafts(form)) fillDraft(form);
  }
}

// A graph may be wider than the page, and then opens at the step that matters.
function revealSteps() {
  for (const graph of all(".graph")) {
    const step = graph.querySelector("[aria-current]") ?? graph.querySelector(".failed, .waiting");
    if (!step) continue;
    const [inner, outer] = [step, graph].map((element) => element.getBoundingClientRect());
    if (inner.right > outer.right) graph.scrollBy(inner.right - outer.right + inner.width / 2, 0);
  }
}

async function fetchPage(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`The server said ${response.status}.`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// What a person has begun to fill in, or opened to read, is never replaced under them.
let isInUse = false;

function replace(id, page) {
  const [old, fresh] = [document.getElementById(id), page.getElementById(id)];
  if (!fresh || old.isEqualNode(fresh)) return;
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  if (focused && !focused.id) return;
  if (id === "live" && document.getElementById("max-cost-value")?.value) return;
  const scrolls = all(".graph", old).map((graph) => [graph.id, graph.scrollLeft]);
  old.replaceWith(fresh);
  for (const [graph, left] of scrolls) document.getElementById(graph)?.scrollTo(left, 0);
  if (focused) document.getElementById(focused.id)?.focus({ preventScroll: true });
}

async function refresh() {
  if (document.hidden || document.querySelector("dialog[open]")) return;
  const url = new URL(location);
  url.searchParams.set("live", "true");
  const fresh = await fetchPage(url);
  const [was, now] = [document, fresh].map((page) => page.getElementById("live"));
  if (!was) return now && location.reload();
  if (now && was.dataset.stamp !== now.dataset.stamp && !isInUse) {
    const whole = await fetchPage(location);
    replace("live", whole);
    replace("details", whole);
    showChosen();
  } else {
    replace("live", fresh);
  }
}

function poll() {
  if (!document.querySelector("[data-polls], [data-reload]")) return;
  // A failed poll is only a late update: the next one follows.
  setTimeout(() => refresh().catch(console.warn).finally(poll), POLL_MS);
}

const reporting = (work) => work.catch((error) => say(error.message, true));

document.addEventListener("click", ({ target }) => {
  isInUse ||= Boolean(target.closest("#details summary"));
  const button = target.closest("[data-post]");
  if (button) reporting(act(button));
});

document.addEventListener("input", ({ target }) => {
  isInUse = true;
  if ("field" in target.dataset) target.dataset.changed = "";
  if ("all" in target.dataset) {
    for (const box of all("tbody input:enabled", target.closest("table"))) box.checked = target.checked;
  }
  showChosen();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if ("answers" in form.dataset) reporting(answer(form, event.submitter.value));
  else if ("maxCost" in form.dataset) reporting(raiseMaxCost(form));
  else return;
  event.preventDefault();
});

if (sessionStorage.getItem(NOTICE_KEY)) say(sessionStorage.getItem(NOTICE_KEY));
sessionStorage.removeItem(NOTICE_KEY);
showChosen();
revealSteps();
poll();
