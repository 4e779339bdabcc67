// Answers the ticked questions of a list, all with one form.

import { capitalized, inputs, one } from "./dom.js";
import { AnswerForm } from "./form.js";
import { parse } from "./json.js";
import { messageOf, reloadSaying, reporting, say } from "./notice.js";
import { saveAnswers } from "./requests.js";
import { recall, remember } from "./storage.js";

export class BulkForm {
  #element;
  #key;
  #form;
  /** What was typed over each question's draft, by its id, and under "" over none.
   * @type {Map<string, [string, Typed][]>} */
  #typed;
  #owner = "";

  /** @param {HTMLElement} element */
  constructor(element) {
    this.#element = element;
    this.#key = `bulk ${element.dataset.key}`;
    const kept = recall(this.#key);
    for (const box of this.#boxes()) box.checked ||= Boolean(kept?.chosen.includes(box.value));
    this.#typed = new Map(kept?.typed);
    this.#form = this.#draw();
    element.addEventListener("input", ({ target }) => this.#onInput(target));
    element.addEventListener("submit", (event) => {
      event.preventDefault();
      const outcome = event.submitter?.getAttribute("value");
      if (outcome) reporting(this.#answer(outcome));
    });
  }

  #boxes = () => inputs("[name=question]:enabled", this.#element);
  #chosen = () => this.#boxes().filter((box) => box.checked);

  /** @param {EventTarget | null} target */
  #onInput(target) {
    this.#typed.set(this.#owner, this.#form.typed());
    if (target instanceof HTMLInputElement && target.matches("[data-all], [name=question]")) {
      if ("all" in target.dataset) for (const box of this.#boxes()) box.checked = target.checked;
      this.#form = this.#draw();
    }
    this.#remember();
  }

  #remember() {
    const typed = [...this.#typed].filter(([, fields]) => fields.length);
    remember(this.#key, { chosen: this.#chosen().map((box) => box.value), typed });
  }

  /** One chosen question fills the form with its draft. */
  #draw() {
    const [holder, chosen] = [one("[data-fields]", this.#element), this.#chosen()];
    one("[data-chosen]", this.#element).textContent = `${chosen.length} chosen`;
    /** @type {FormField[]} */
    const form = parse(this.#element.dataset.form ?? "[]");
    const hasDrafts = this.#boxes().some((box) => box.dataset.draft);
    this.#owner = hasDrafts && chosen.length === 1 ? (chosen[0]?.value ?? "") : "";
    const typed = this.#typed.get(this.#owner) ?? this.#typed.get("");
    if (!hasDrafts) {
      return new AnswerForm(holder, { form, draft: null, partlyHidden: [] }, typed);
    }
    if (chosen.length !== 1) {
      return new AnswerForm(holder, { form: forMany(form), draft: {}, partlyHidden: [] }, typed);
    }
    const { draft = "{}", partlyHidden = "[]" } = chosen[0]?.dataset ?? {};
    const question = { form, draft: parse(draft), partlyHidden: parse(partlyHidden) };
    return new AnswerForm(holder, question, typed);
  }

  /** @param {string} outcome */
  async #answer(outcome) {
    const chosen = this.#chosen();
    if (!chosen.length) throw new Error("Tick the questions to answer first.");
    const payload = this.#form.payload();
    if (payload === undefined) return;
    const tally = { saved: 0, left: 0, details: /** @type {string[]} */ ([]) };
    for (const [url, boxes] of Map.groupBy(chosen, (box) => box.dataset.url ?? "")) {
      try {
        const given = boxes.map((box) => ({ id: box.value, outcome, payload }));
        const { verdicts, note } = await saveAnswers(url, given);
        for (const [at, verdict] of verdicts.entries()) this.#take(verdict, boxes[at], tally);
        if (note) tally.details.push(note);
      } catch (error) {
        tally.left += boxes.length;
        tally.details.push(messageOf(error));
      }
    }
    const others = chosen.length - tally.saved;
    const saved = `Answered ${tally.saved} ${tally.saved === 1 ? "question" : "questions"}.`;
    const text = others ? `${saved} Your answer was not saved for ${others}:` : saved;
    if (tally.left) {
      say(text, [...new Set(tally.details)], true);
      this.#form.focusFault();
    } else {
      // If no answer was saved, what was typed may be wanted for other questions.
      if (tally.saved) for (const owner of [this.#owner, ""]) this.#typed.delete(owner);
      this.#remember();
      reloadSaying(text, [...new Set(tally.details)]);
    }
  }

  /** @param {Verdict} verdict @param {HTMLInputElement | undefined} box
   * @param {{ saved: number, left: number, details: string[] }} tally */
  #take({ result, cause, faults }, box, tally) {
    if (result === "saved") tally.saved += 1;
    else if (faults.length) tally.details.push(capitalized(cause));
    else tally.details.push(`${box?.dataset.item}: ${cause}`);
    if (result === "refused") tally.left += 1;
    else box?.closest("li")?.remove();
    this.#form.show(faults);
  }
}

/** Drafts differ, so only single values can be changed in many at once.
 * @param {FormField[]} form @returns {FormField[]} */
function forMany(form) {
  const single = form.filter(({ kind }) => kind !== "object" && kind !== "list");
  return single.map(({ default: _default, ...field }) =>
    field.kind === "boolean" ? { ...field, kind: "choice", choices: [true, false] } : field,
  );
}
