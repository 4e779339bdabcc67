// The script of the Workflow tab and of the inbox. The server draws those pages.

import { act, raiseMaxCost } from "./actions.js";
import { BulkForm } from "./bulk.js";
import { all, inputs } from "./dom.js";
import { parse } from "./json.js";
import { poll, revealSteps } from "./live.js";
import { reporting, say, sayWhatWasKept } from "./notice.js";
import { Outbox } from "./outbox.js";
import { readable } from "./readable.js";

/** The queue may have been left before it learnt what became of its last answers. */
function sendLeftAnswers() {
  /** @type {string[]} */
  const problems = [];
  /** @param {import("./outbox.js").Given} given @param {Verdict} verdict */
  function report({ item }, { result, cause }) {
    if (result === "saved") return;
    const ending = result === "refused" ? " Review it again: your changes are kept." : "";
    problems.push(`${item}: ${cause}${ending}`);
    say("Some of your last answers were not saved:", problems, true);
  }
  const user = document.querySelector("[data-user]")?.getAttribute("data-user");
  if (user) new Outbox(user, report, () => {}).release();
}

function drawForms() {
  for (const form of all("[data-form]")) new BulkForm(form);
}

document.addEventListener("click", ({ target }) => {
  const button = target instanceof Element ? target.closest("[data-post]") : null;
  if (button instanceof HTMLElement) reporting(act(button));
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

for (const holder of all("[data-value]"))
  holder.append(readable(parse(holder.dataset.value ?? "")));
sayWhatWasKept();
sendLeftAnswers();
drawForms();
revealSteps();
poll(drawForms);
