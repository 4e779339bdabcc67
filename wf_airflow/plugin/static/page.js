// The script of the Workflow tab and of the inbox. The server draws those pages.

import { act, raiseMaxCost } from "./actions.js";
import { drawForms } from "./bulk.js";
import { settle, USER } from "./corrections.js";
import { all, inputs } from "./dom.js";
import { parse } from "./json.js";
import { withLinks } from "./links.js";
import { poll, revealSteps } from "./live.js";
import { reloadSaying, reporting, say, sayWhatWasKept } from "./notice.js";
import { Outbox } from "./outbox.js";
import { readable } from "./readable.js";

/** The queue may have been left before it learnt what became of its last answers.
 * @returns {string[]} The ids of their questions. */
function sendLeftAnswers() {
  if (!USER) return [];
  const lead = "Some of your last answers were not saved:";
  /** @type {string[]} */
  const problems = [];
  let isListStale = false;
  /** @param {import("./outbox.js").Given} given @param {Verdict} verdict */
  function report({ id, item }, verdict) {
    settle(verdict);
    const isOpen = verdict.result === "refused";
    isListStale ||= !isOpen && inputs("[name=question]").some((box) => box.value === id);
    if (verdict.result === "saved") return;
    const ending = isOpen ? " Review it again: your changes are kept." : "";
    problems.push(`${item}: ${verdict.cause}${ending}`);
    say(lead, problems, true);
  }
  const outbox = new Outbox(USER, report, () => {
    if (!isListStale || outbox.unsaved.length) return;
    reloadSaying(problems.length ? lead : "Your last answers are saved.", problems);
  });
  outbox.release();
  return outbox.unsaved.map(({ id }) => id);
}

/** Airflow's frame may not open another page, so the page around it follows such a link.
 * @param {HTMLAnchorElement} link @param {Event} event */
function followOutside(link, event) {
  const outer = window.frameElement?.ownerDocument;
  if (!outer) return;
  event.preventDefault();
  Object.assign(outer.createElement("a"), { href: link.href }).click();
}

/** Airflow keeps this frame as it is when someone picks another iteration of the task. */
function followIteration() {
  const outer = window.frameElement?.ownerDocument.location;
  const own = new URLSearchParams(location.search);
  if (!outer || !own.has("iteration") || !location.pathname.includes("/tasks/")) return;
  /** @param {string} search */
  const regionIn = (search) => {
    const given = new URLSearchParams(search);
    const query = new URLSearchParams({ map_index: own.get("map_index") ?? "" });
    for (const name of ["region_id", "region_index"]) query.set(name, given.get(name) ?? "");
    return query.toString();
  };
  const shown = regionIn(own.has("region_id") ? location.search : outer.search);
  const watch = setInterval(() => {
    if (regionIn(outer.search) === shown) return;
    clearInterval(watch);
    location.replace(`?${regionIn(outer.search)}`);
  }, 200);
}

document.addEventListener("click", (event) => {
  const { target } = event;
  const pressed = target instanceof Element ? target.closest("[data-post], [data-outer]") : null;
  if (pressed instanceof HTMLAnchorElement) followOutside(pressed, event);
  else if (pressed instanceof HTMLElement) reporting(act(pressed));
});

document.addEventListener("input", ({ target }) => {
  if (target instanceof HTMLInputElement && target.id === "choose-all") {
    for (const box of inputs("[name=item]")) box.checked = target.checked;
  }
});

document.addEventListener("submit", (event) => {
  if (event.target instanceof HTMLElement && "maxCost" in event.target.dataset) {
    event.preventDefault();
    reporting(raiseMaxCost(event.target));
  }
});

function drawValues() {
  for (const holder of all("[data-value]:empty")) {
    const { value = "", files } = holder.dataset;
    holder.append(readable(parse(value), files, holder.matches(".small")));
  }
  for (const holder of all("[data-links]"))
    holder.replaceChildren(...withLinks(holder.textContent));
}

drawValues();
sayWhatWasKept();
drawForms(sendLeftAnswers());
revealSteps();
followIteration();
poll(() => {
  drawValues();
  drawForms();
});
