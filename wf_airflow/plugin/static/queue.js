// The review queue: one question at a time, and one key for each outcome.
//
// Only the reviewer's own key or click replaces one question with another. So an answer is always
// for the question that was on the screen when they gave it.

import { faultsOf, keepFaults, keepTyped, settle, typedFor } from "./corrections.js";
import { button, isSecondClick, make, one } from "./dom.js";
import { filesIn, release } from "./files.js";
import { AnswerForm, focusInput } from "./form.js";
import { messageOf, reporting } from "./notice.js";
import { Outbox } from "./outbox.js";
import { readable } from "./readable.js";
import { recall, remember } from "./storage.js";
import { Supply } from "./supply.js";

const LOOK_MS = 3000;
const RENEW_MS = 60_000;

const { url = "", first = "", user = "" } = one("#queue").dataset;
const supply = new Supply(url);
const outbox = new Outbox(user, takeVerdict, showState);
/** The questions whose answers are not saved yet. @type {Map<string, Question>} */
const answered = new Map();
/** @type {{ question: Question, form: AnswerForm } | undefined} */
let current;
/** What the next question shows. Its files load while the reviewer is busy with this one.
 * @type {{ id: string, parts: HTMLElement[] } | undefined} */
let ahead;
let savedCount = 0;
let clickedAt = -Infinity;
let isLoading = false;
/** Whether the loading that is under way is for a question that will then be opened. */
let isOpening = false;
/** Whether the reviewer has done something that the server should hear of. */
let isLoadDue = false;
let renewedAt = 0;
let loadingTrouble = "";

const currentKey = `current ${url}`;
const inUse = () => [...(current ? [current.question] : []), ...outbox.unsaved].map(({ id }) => id);

/** @param {Question | undefined} question */
function open(question) {
  const hadFocus = document.hasFocus();
  one("#question").hidden = !question;
  one("#none").hidden = Boolean(question);
  remember(currentKey, question?.id);
  current = question && { question, form: draw(question) };
  showState();
  if (question || hadFocus) one(question ? "#kind" : "#none").focus({ preventScroll: true });
  scrollTo(0, 0);
  current?.form.revealFault();
}

/** Go on to the next question. If another reviewer may have it, the server is asked first. */
function advance() {
  const isSure = supply.peek() && (!supply.isContested || loadingTrouble);
  open(isSure ? supply.loaded.shift() : undefined);
  load();
}

/** For a button that moves on. @param {() => void} action */
function onClick(action) {
  return (/** @type {MouseEvent} */ event) => {
    if (isSecondClick(event, clickedAt)) return;
    clickedAt = performance.now();
    action();
  };
}

/** @param {Question} question */
function draw(question) {
  const { id, kind, item, task, deadline, refusal, note } = question;
  one("#kind").textContent = `${kind}: ${item}`;
  const link = make("a", { href: `${question.itemUrl}#views` }, task);
  one("#facts").replaceChildren(link, ...(deadline ? [make("span", {}, `due ${deadline}`)] : []));
  const warnings = [refusal && `The last answer could not be used: ${refusal}`, note];
  one("#warnings").replaceChildren(
    ...warnings.flatMap((text) => (text ? [make("p", { class: "error" }, text)] : [])),
  );
  release(one("#shown"));
  one("#shown").replaceChildren(...(ahead?.id === id ? ahead.parts : partsOf(question)));
  if (ahead?.id === id) ahead = undefined;
  one("#outcomes").replaceChildren(...question.outcomes.map(outcomeButton));
  const form = new AnswerForm(one("#fields"), question, typedFor(id));
  form.show(faultsOf(id) ?? question.faults);
  return form;
}

/** What a question shows, and the files that only its draft has. @param {Question} question */
function partsOf({ shown, draft, fileUrl }) {
  const known = filesIn(shown).map((file) => file.$file);
  const others = filesIn(draft).filter((file) => !known.includes(file.$file));
  const values = Object.keys(shown).length ? [shown, ...others] : others;
  return values.map((value) => readable(value, fileUrl));
}

function loadNextFiles() {
  const next = supply.peek();
  if (!current || !next || next.id === ahead?.id) return;
  for (const part of ahead?.parts ?? []) release(part);
  ahead = { id: next.id, parts: partsOf(next) };
}

/** @param {string} outcome @param {number} position */
function outcomeButton(outcome, position) {
  const label = outcome === "submitted" ? "Submit " : `${outcome} `;
  const element = button(
    label,
    onClick(() => give(position)),
    { class: position ? "" : "primary" },
  );
  if (position < 9) {
    element.setAttribute("aria-keyshortcuts", `${position + 1}`);
    element.append(make("kbd", { "aria-hidden": "true" }, `${position + 1}`));
  }
  return element;
}

/** @param {number} position */
function give(position) {
  if (current && supply.hasClosed(current.question.id)) return skip();
  const outcome = current?.question.outcomes[position];
  const payload = outcome === undefined ? undefined : current?.form.payload();
  if (!current || outcome === undefined || payload === undefined) return;
  const { id, item, answerUrl } = current.question;
  outbox.add({ id, item, url: answerUrl, outcome, payload });
  answered.set(id, current.question);
  keepFaults(id, undefined);
  document.getElementById(`problem-${id}`)?.remove();
  advance();
}

function skip() {
  if (!current) return;
  if (!supply.hasClosed(current.question.id)) supply.skip(current.question.id);
  advance();
}

function undo() {
  const question = answered.get(outbox.undo()?.id ?? "");
  if (!question) return;
  answered.delete(question.id);
  if (current) supply.loaded.unshift(current.question);
  open(question);
  load();
}

/** @param {import("./outbox.js").Given} given @param {Verdict} verdict */
function takeVerdict(given, verdict) {
  const question = answered.get(given.id);
  answered.delete(given.id);
  settle(verdict);
  if (verdict.result !== "saved") showProblem(given, verdict);
  if (verdict.result === "refused") {
    // It does not take the place of the one on the screen, which the next key is meant for.
    if (question && current) supply.loaded.unshift(question);
    else if (question) open(question);
    return;
  }
  supply.noteAnswered(given.id);
  savedCount += Number(verdict.result === "saved");
}

/** @param {import("./outbox.js").Given} given @param {Verdict} verdict */
function showProblem({ id, item, payload }, { result, cause }) {
  const lead = result === "same" ? `${item} was answered` : `Your answer to ${item} is not saved`;
  const ending = result === "refused" ? " It opens again, with your changes." : "";
  const text = make("p", { class: "grow" }, `${lead}: ${cause}${ending}`);
  const problem = make("div", { id: `problem-${id}`, class: result === "same" ? "note" : "error" });
  const dismiss = button("Dismiss", () => {
    problem.remove();
    one(current ? "#kind" : "#none").focus();
  });
  problem.append(make("div", { class: "row" }, text, dismiss));
  if (result === "closed" && Object.keys(payload ?? {}).length) {
    problem.append(make("details", {}, make("summary", {}, "What you entered"), readable(payload)));
  }
  document.getElementById(problem.id)?.remove();
  one("#problems").append(problem);
}

function showState() {
  const unsaved = outbox.unsaved.map(({ id }) => id);
  const left = supply.left(unsaved);
  const counts = [`${left} open`, `${savedCount} saved`];
  if (supply.skipped.size) counts.push(`${supply.skipped.size} skipped`);
  one("#counts").textContent = supply.counts ? counts.join(" · ") : "";
  setText("#saving", savingText(unsaved.length));
  one("#saving").classList.toggle("bad", Boolean(outbox.trouble));
  one("#undo").hidden = !outbox.undoable;
  one("#again").hidden = !supply.skipped.size;
  setText("#none-text", loadingTrouble || whyNone(left));
  const hasClosed = Boolean(current && supply.hasClosed(current.question.id));
  one("#closed").hidden = !hasClosed;
  one("#outcomes").hidden = hasClosed;
  loadNextFiles();
}

/** A screen reader reads a status again whenever it is set.
 * @param {string} selector @param {string} text */
function setText(selector, text) {
  if (one(selector).textContent !== text) one(selector).textContent = text;
}

/** @param {number} unsaved */
function savingText(unsaved) {
  const answers = unsaved === 1 ? "1 answer is" : `${unsaved} answers are`;
  if (outbox.trouble) return `${answers} not saved yet, and will be sent again. ${outbox.trouble}`;
  if (outbox.undoable) return `Your answer to ${outbox.undoable.item} is not saved yet.`;
  if (unsaved) return `${answers} being saved…`;
  return savedCount ? "Nothing is waiting to be saved." : "";
}

/** @param {number} left */
function whyNone(left) {
  const { counts, skipped } = supply;
  const taken = left - skipped.size;
  if (!counts || (taken > 0 && (isLoadDue || isOpening))) return "Loading…";
  /** @type {[number, string][]} */
  const reasons = [
    [skipped.size, "You have skipped"],
    [taken, "Other reviewers are working on"],
    [counts.forOthers, "Only their assignees may answer"],
    [counts.notPermitted, "You do not have the permission to answer"],
  ];
  const said = reasons.flatMap(([count, why]) =>
    count > 0 ? [`${why} ${count} open ${count === 1 ? "question" : "questions"}.`] : [],
  );
  return said.join(" ") || "No question is open.";
}

/** Ask the server what is open. With nothing on the screen, it then opens the next question.
 * @param {{ first?: string, onlyLooks?: boolean }} how */
async function load({ first = "", onlyLooks = false } = {}) {
  isLoadDue ||= !onlyLooks;
  if (isLoading) return;
  const opens = current ? "" : (supply.peek()?.id ?? "");
  const how = { first, opens, onlyLooks: !isLoadDue };
  [isLoading, isOpening, isLoadDue] = [true, isLoadDue && Boolean(opens || !supply.counts), false];
  showState();
  try {
    await supply.load(inUse, how);
    loadingTrouble = "";
    if (!how.onlyLooks) renewedAt = Date.now();
  } catch (error) {
    loadingTrouble = `The questions cannot be loaded. ${messageOf(error)}`;
  }
  [isLoading, isOpening] = [false, false];
  const next = supply.peek();
  if (!current && next) {
    const isOurs = [first, opens].includes(next.id) || !supply.isContested || loadingTrouble;
    if (isOurs) open(supply.loaded.shift());
    isLoadDue ||= !loadingTrouble && next.id !== opens;
  } else if (
    current &&
    !next &&
    supply.hasClosed(current.question.id) &&
    !current.form.typed().length
  ) {
    open(undefined);
    isLoadDue = true;
  }
  showState();
  if (isLoadDue) load();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const target = event.target instanceof Element ? event.target : document.body;
  const isInField = target.matches("input, textarea, select");
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  /** @type {Record<string, () => void>} */
  const keys = { s: skip, u: undo, e: () => focusInput(one("#fields")) };
  for (let position = 0; position < 9; position++) keys[position + 1] = () => give(position);
  let action = isInField || hasModifier ? undefined : keys[event.key.toLowerCase()];
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) action = () => give(0);
  if (event.key === "Escape" && isInField) action = () => one("#kind").focus();
  if (!action || event.isComposing) return;
  event.preventDefault();
  // A key that is held down must not answer questions that nobody has read.
  if (!event.repeat) action();
}

document.addEventListener("keydown", onKey);
one("#skip").addEventListener("click", onClick(skip));
one("#undo").addEventListener("click", undo);
one("#question").addEventListener("submit", (event) => event.preventDefault());
one("#fields").addEventListener("input", () => {
  if (current) keepTyped(current.question.id, current.form.typed());
  if (Date.now() > renewedAt + RENEW_MS) load();
});
one("#again").addEventListener("click", () => {
  supply.forgetSkipped();
  load();
});
addEventListener("error", ({ error }) => reporting(Promise.reject(error)));
addEventListener("beforeunload", (event) => outbox.trouble && event.preventDefault());
// A click on Airflow's own navigation removes this page, with no time left to send anything.
addEventListener("blur", () => outbox.release());
addEventListener("pagehide", () => {
  outbox.sendBlindly();
  supply.release(outbox.unsaved.map(({ id }) => id));
});
setInterval(() => !document.hidden && load({ onlyLooks: Boolean(current) }), LOOK_MS);

outbox.release();
// A refresh comes back to the question that was on the screen, and not to the first one.
const address = new URL(location.href);
address.searchParams.delete("first");
history.replaceState(null, "", address);
load({ first: first || recall(currentKey) });
