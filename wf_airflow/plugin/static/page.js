// The script of the Workflow tab and of the inbox. The server draws those pages.

import { act, raiseMaxCost } from "./actions.js";
import { BulkForm } from "./bulk.js";
import { all, inputs } from "./dom.js";
import { parse } from "./json.js";
import { poll, revealSteps } from "./live.js";
import { reporting, sayWhatWasKept } from "./notice.js";
import { readable } from "./readable.js";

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
drawForms();
revealSteps();
poll(drawForms);
