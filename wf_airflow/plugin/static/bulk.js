// Answers the ticked questions of a list, all with one form.
//
// What is typed belongs to the questions that are ticked. It goes when the last of those has
// closed or is unticked, so that it is never saved for a question that has taken their place.

import { faultsOf, keepTyped, settle, typedFor } from "./corrections.js";
import { all, capitalized, inputs, isSecondClick, make, one } from "./dom.js";
import { AnswerForm } from "./form.js";
import { isFields, parse } from "./json.js";
import { messageOf, reloadSaying, reporting, say, sayAlso } from "./notice.js";
import { saveAnswers } from "./requests.js";
import { recall, remember } from "./storage.js";

/** What outlasts a refresh, for one form: the id and the item of each question that is ticked and of
 * each that is corrected, and what was typed for all the ticked ones.
 * @typedef {{ chosen: [string, string][], corrected: [string, string][],
 *   forAll: [string, Typed][] }} Kept */

const KEY = `forms ${location.pathname}${location.search}`;

/** @type {Map<string, Kept>} */
const kept = new Map(recall(KEY));

/** Call this whenever the list has been drawn.
 * @param {string[]} answered The questions whose answers are on their way from the queue. */
export function drawForms(answered = []) {
  const forms = new Map(all("[data-form]").map((form) => [form.dataset.key ?? "", form]));
  let hasLostOne = false;
  for (const [key, state] of kept) {
    const form = forms.get(key);
    const listed = new Set(form ? boxesOf(form).map((box) => box.value) : []);
    state.corrected = state.corrected.filter(([id]) => !answered.includes(id));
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
  const owners = state.corrected.filter(([id]) => !listed.has(id) && typedFor(id));
  state.corrected = [];
  const lost = owners.flatMap(([id]) => typedFor(id) ?? []);
  if (gone.length && !state.chosen.length && state.forAll.length) {
    owners.push(...gone);
    lost.push(...state.forAll.splice(0));
  }
  if (lost.length) {
    const items = [...new Map(owners).values()].join(", ");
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
  #forAll;
  /** The id of the question whose own draft is in the form, if there is one. */
  #owner = "";
  #isSending = false;
  #isUnread;

  /** @param {HTMLElement} element @param {string} key @param {boolean} mayTick */
  constructor(element, key, mayTick) {
    this.#element = element;
    this.#key = key;
    this.#fields = parse(element.dataset.form ?? "[]");
    const [state, boxes] = [kept.get(key), boxesOf(element)];
    const chosen = new Map(state?.chosen);
    this.#forAll = state?.forAll ?? [];
    const isOnlyOne =
      mayTick && !this.#forAll.length && all("li", one(".asked", element)).length === 1;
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
    if (target instanceof HTMLInputElement && target.matches("[data-all], [name=question]")) {
      const boxes = "all" in target.dataset ? boxesOf(this.#element) : [];
      for (const box of boxes) box.checked = target.checked;
      if (!this.#chosen().length) this.#forAll = [];
      this.#form = this.#draw();
    } else if (this.#owner) keepTyped(this.#owner, this.#form.typed());
    else this.#forAll = this.#form.typed();
    this.#remember();
  }

  #remember() {
    const boxes = boxesOf(this.#element);
    kept.set(this.#key, {
      chosen: this.#chosen().map(idAndItem),
      corrected: boxes.filter((box) => typedFor(box.value)).map(idAndItem),
      forAll: this.#forAll,
    });
    remember(KEY, [...kept]);
    for (const box of boxes) {
      one("[data-corrected]", box.closest("li") ?? box).hidden = !isCorrected(box);
    }
  }

  /** One chosen question fills the form with its draft, or with its answer that was refused. */
  #draw() {
    const [holder, chosen] = [one("[data-fields]", this.#element), this.#chosen()];
    one("[data-chosen]", this.#element).textContent = `${chosen.length} chosen`;
    const only = chosen.length === 1 ? chosen[0] : undefined;
    if (only && (only.dataset.draft || only.dataset.refused || typedFor(only.value))) {
      this.#owner = only.value;
      const form = this.#formOf(only, holder, typedFor(only.value) ?? this.#forAll);
      form.show(faultsOf(only.value) ?? parse(only.dataset.faults ?? "[]"));
      form.revealFault();
      return form;
    }
    this.#owner = "";
    const hasDrafts = boxesOf(this.#element).some((box) => box.dataset.draft);
    const form = hasDrafts ? forMany(this.#fields) : this.#fields;
    const question = { form, draft: hasDrafts ? {} : null, partlyHidden: [] };
    return new AnswerForm(holder, question, this.#forAll);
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
    if (box.value === this.#owner || !isCorrected(box)) return forAll;
    const own = this.#formOf(box, make("div"), typedFor(box.value)).payload();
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
      this.#forAll = [];
      this.#remember();
    }
    reloadSaying(text, [...new Set(tally.details)]);
  }

  /** @param {Verdict} verdict @param {HTMLInputElement | undefined} box
   * @param {{ saved: number, left: number, details: string[] }} tally */
  #take(verdict, box, tally) {
    const { result, cause, faults } = verdict;
    if (result === "saved") tally.saved += 1;
    else if (faults.length) tally.details.push(capitalized(cause));
    else tally.details.push(`${box?.dataset.item}: ${cause}`);
    if (result === "saved") settle(verdict);
    if (result === "refused") tally.left += 1;
    else box?.closest("li")?.remove();
    this.#form.show(faults);
  }
}

/** @param {HTMLInputElement} box @returns {[string, string]} */
const idAndItem = (box) => [box.value, box.dataset.item ?? ""];

/** @param {HTMLInputElement} box */
function isCorrected({ value, dataset }) {
  return Boolean(dataset.draft && (dataset.refused || typedFor(value)));
}

/** Drafts differ, so only single values can be changed in many at once.
 * @param {FormField[]} form @returns {FormField[]} */
function forMany(form) {
  const single = form.filter(({ kind }) => kind !== "object" && kind !== "list");
  return single.map(({ default: _default, ...field }) =>
    field.kind === "boolean" ? { ...field, kind: "choice", choices: [true, false] } : field,
  );
}
