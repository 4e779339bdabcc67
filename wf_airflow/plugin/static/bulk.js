// Answers the ticked questions of a list, all with one form.
//
// What is typed belongs to the questions that are ticked. It goes when the last of those has
// closed, so that it is never saved for a question that has taken their place.

import { all, capitalized, inputs, isSecondClick, make, one } from "./dom.js";
import { AnswerForm } from "./form.js";
import { isFields, parse } from "./json.js";
import { messageOf, reloadSaying, reporting, say, sayAlso } from "./notice.js";
import { saveAnswers } from "./requests.js";
import { recall, remember } from "./storage.js";

/** What outlasts a refresh, for one form: the id and the item of each ticked question, and what was
 * typed over one question's draft, by its id, or for all the ticked ones, under `FOR_ALL`.
 * @typedef {{ chosen: [string, string][], typed: [string, [string, Typed][]][] }} Kept */

const FOR_ALL = "";
const KEY = `bulk ${location.pathname}${location.search}`;

/** @type {Map<string, Kept>} */
const kept = new Map(recall(KEY));

/** Call this whenever the list has been drawn. */
export function drawForms() {
  const forms = new Map(all("[data-form]").map((form) => [form.dataset.key ?? "", form]));
  let hasLostOne = false;
  for (const [key, state] of kept) {
    const form = forms.get(key);
    const listed = new Set(form ? boxesOf(form).map((box) => box.value) : []);
    hasLostOne = dropClosed(state, listed) || hasLostOne;
  }
  // The only question is ticked for the person, unless it has just taken another's place.
  for (const [key, form] of forms) new BulkForm(form, key, !hasLostOne);
  remember(KEY, [...kept]);
}

/** @param {HTMLElement} form */
const boxesOf = (form) => inputs("[name=question]:enabled", form);

/** Says whether a ticked question has gone. @param {Kept} state @param {Set<string>} listed */
function dropClosed(state, listed) {
  const gone = state.chosen.filter(([id]) => !listed.has(id));
  state.chosen = state.chosen.filter(([id]) => listed.has(id));
  const isOver = (/** @type {string} */ owner) =>
    owner === FOR_ALL ? gone.length > 0 && !state.chosen.length : !listed.has(owner);
  const lost = state.typed.filter(([owner]) => isOver(owner)).flatMap(([, fields]) => fields);
  state.typed = state.typed.filter(([owner]) => !isOver(owner));
  if (lost.length) {
    const items = gone.map(([, item]) => item).join(", ") || "a question";
    const texts = lost.flatMap(([name, { text }]) =>
      text ? [make("li", {}, `${name}: ${text}`)] : [],
    );
    sayAlso(
      `What you typed for ${items} is not saved, as that is no longer open here.`,
      make("ul", { tabindex: "0" }, ...texts),
    );
  }
  return gone.length > 0;
}

class BulkForm {
  #element;
  #key;
  /** @type {FormField[]} */
  #fields;
  #form;
  /** @type {Map<string, [string, Typed][]>} */
  #typed;
  #owner = FOR_ALL;
  #isSending = false;
  #isUnread;

  /** @param {HTMLElement} element @param {string} key @param {boolean} mayTick */
  constructor(element, key, mayTick) {
    this.#element = element;
    this.#key = key;
    this.#fields = parse(element.dataset.form ?? "[]");
    const [state, boxes] = [kept.get(key), boxesOf(element)];
    const chosen = new Map(state?.chosen);
    this.#typed = new Map(state?.typed);
    const isOnlyOne =
      mayTick && !this.#typed.size && all("li", one(".asked", element)).length === 1;
    for (const box of boxes) box.checked = chosen.has(box.value) || isOnlyOne;
    this.#form = this.#draw();
    this.#remember();
    // Only a question that was just ticked for the person can be answered unread.
    const shownAt = performance.now();
    this.#isUnread = this.#chosen().some((box) => !chosen.has(box.value));
    element.addEventListener("input", ({ target }) => this.#onInput(target));
    for (const button of all("button[value]", element)) {
      button.addEventListener("click", (event) => {
        if (this.#isUnread && isSecondClick(event, shownAt)) event.preventDefault();
      });
    }
    element.addEventListener("submit", (event) => {
      event.preventDefault();
      const outcome = event.submitter?.getAttribute("value");
      if (outcome && !this.#isSending) reporting(this.#answer(outcome));
    });
  }

  #chosen = () => boxesOf(this.#element).filter((box) => box.checked);

  /** @param {EventTarget | null} target */
  #onInput(target) {
    this.#isUnread = false;
    this.#typed.set(this.#owner, this.#form.typed());
    if (target instanceof HTMLInputElement && target.matches("[data-all], [name=question]")) {
      const boxes = "all" in target.dataset ? boxesOf(this.#element) : [];
      for (const box of boxes) box.checked = target.checked;
      this.#form = this.#draw();
    }
    this.#remember();
  }

  #remember() {
    const chosen = this.#chosen();
    kept.set(this.#key, {
      chosen: chosen.map((box) => [box.value, box.dataset.item ?? ""]),
      typed: [...this.#typed].filter(([, fields]) => fields.length),
    });
    remember(KEY, [...kept]);
    for (const box of boxesOf(this.#element)) {
      one("[data-corrected]", box.closest("li") ?? box).hidden = !this.#isCorrected(box);
    }
  }

  /** @param {HTMLInputElement} box */
  #isCorrected(box) {
    return Boolean(
      this.#typed.get(box.value)?.length || (box.dataset.draft && box.dataset.refused),
    );
  }

  /** One chosen question fills the form with its draft, or with its answer that was refused. */
  #draw() {
    const [holder, chosen] = [one("[data-fields]", this.#element), this.#chosen()];
    one("[data-chosen]", this.#element).textContent = `${chosen.length} chosen`;
    const only = chosen.length === 1 ? chosen[0] : undefined;
    if (only && (only.dataset.draft || only.dataset.refused)) {
      this.#owner = only.value;
      const form = this.#formOf(
        only,
        holder,
        this.#typed.get(only.value) ?? this.#typed.get(FOR_ALL),
      );
      form.show(parse(only.dataset.faults ?? "[]"));
      form.revealFault();
      return form;
    }
    this.#owner = FOR_ALL;
    const hasDrafts = boxesOf(this.#element).some((box) => box.dataset.draft);
    const form = hasDrafts ? forMany(this.#fields) : this.#fields;
    const question = { form, draft: hasDrafts ? {} : null, partlyHidden: [] };
    return new AnswerForm(holder, question, this.#typed.get(FOR_ALL));
  }

  /** @param {HTMLInputElement} box @param {HTMLElement} holder @param {[string, Typed][]} [typed] */
  #formOf({ dataset }, holder, typed) {
    const { draft = "null", partlyHidden = "[]", refused = "{}" } = dataset;
    const given = {
      draft: parse(draft),
      partlyHidden: parse(partlyHidden),
      refused: parse(refused),
    };
    return new AnswerForm(holder, { form: this.#fields, ...given }, typed);
  }

  /** A question's own corrections, and over them what the form has for all.
   * @param {HTMLInputElement} box @param {Value} forAll */
  #payloadOf(box, forAll) {
    if (box.value === this.#owner || !box.dataset.draft || !this.#isCorrected(box)) return forAll;
    const own = this.#formOf(box, make("div"), this.#typed.get(box.value)).payload();
    if (own === undefined) {
      throw new Error(
        `Your correction of ${box.dataset.item} has a fault. Tick only that to see it.`,
      );
    }
    return isFields(own) && isFields(forAll) ? { ...own, ...forAll } : own;
  }

  /** @param {string} outcome */
  async #answer(outcome) {
    const chosen = this.#chosen();
    if (!chosen.length) throw new Error("Tick the questions to answer first.");
    const forAll = this.#form.payload();
    if (forAll === undefined) return;
    const answers = chosen.map((box) => ({
      box,
      id: box.value,
      outcome,
      payload: this.#payloadOf(box, forAll),
    }));
    const tally = { saved: 0, left: 0, details: /** @type {string[]} */ ([]) };
    this.#isSending = true;
    for (const [url, given] of Map.groupBy(answers, ({ box }) => box.dataset.url ?? "")) {
      try {
        const { verdicts, note } = await saveAnswers(url, given);
        for (const [at, verdict] of verdicts.entries()) this.#take(verdict, given[at]?.box, tally);
        if (note) tally.details.push(note);
      } catch (error) {
        tally.left += given.length;
        tally.details.push(messageOf(error));
      }
    }
    const others = chosen.length - tally.saved;
    const saved = `Answered ${tally.saved} ${tally.saved === 1 ? "question" : "questions"}.`;
    const text = others ? `${saved} Your answer was not saved for ${others}:` : saved;
    if (tally.left) {
      this.#isSending = false;
      this.#remember();
      say(text, [...new Set(tally.details)], true);
      this.#form.focusFault();
      return;
    }
    // If none was saved, the next page says what was typed, as it finds those questions gone.
    if (tally.saved) {
      this.#typed.delete(FOR_ALL);
      this.#remember();
    }
    reloadSaying(text, [...new Set(tally.details)]);
  }

  /** @param {Verdict} verdict @param {HTMLInputElement | undefined} box
   * @param {{ saved: number, left: number, details: string[] }} tally */
  #take({ id, result, cause, faults }, box, tally) {
    if (result === "saved") tally.saved += 1;
    else if (faults.length) tally.details.push(capitalized(cause));
    else tally.details.push(`${box?.dataset.item}: ${cause}`);
    if (result === "saved") this.#typed.delete(id);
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
