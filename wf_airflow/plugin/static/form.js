// The form of an answer. With a draft, the answer has only the fields that were changed.

import { all, make } from "./dom.js";
import { editorFor } from "./editors.js";
import { asText, member } from "./json.js";

const MASK = "***";
const READ_ONLY = "A part of this is hidden, so it cannot be changed here.";
const STILL_MASKED = `Replace ${MASK} with the real text, or leave this field as it was.`;

export class AnswerForm {
  #editors;
  #holder;
  #hasDraft;
  /** The fields of the last answer that its editors start from. @type {Fields} */
  #refused;
  /** Those that are shown as changes to the draft instead. @type {Set<string>} */
  #corrected = new Set();
  #partlyHidden;
  #fault = make("p", { class: "bad", "data-fault": "", tabindex: "-1", hidden: "" });

  /** @param {HTMLElement} holder It is filled with the fields.
   * @param {Pick<Question, "form" | "draft" | "partlyHidden"> & { refused?: Fields }} question
   * @param {[string, Typed][]} [typed] */
  constructor(holder, { form, draft, partlyHidden, refused = {} }, typed) {
    const kept = new Map(typed);
    this.#refused = { ...refused };
    const editors = form.map((field) => {
      const start = member({ ...draft, ...refused }, field.name);
      if (!partlyHidden.includes(field.name) || typeof start !== "object") {
        return this.#editorOver(member(draft ?? {}, field.name), field, kept.get(field.name));
      }
      // An answer replaces a whole field, so it would replace the hidden part too.
      const editor = editorFor({ ...field, hint: READ_ONLY }, start);
      for (const each of all("input, textarea, select, button", editor.element)) {
        each.setAttribute("disabled", "");
      }
      return editor;
    });
    this.#editors = new Map(editors.map((editor, at) => [form[at]?.name ?? "", editor]));
    this.#holder = holder;
    this.#hasDraft = draft !== null;
    this.#partlyHidden = partlyHidden;
    holder.replaceChildren(...editors.map((editor) => editor.element));
  }

  /** What a refused answer has changed is shown as if it had just been typed over the draft.
   * @param {Value | undefined} drafted @param {FormField} field @param {Typed} [typed] */
  #editorOver(drafted, field, typed) {
    const earlier = member(this.#refused, field.name);
    if (earlier === undefined) return editorFor(field, drafted, typed);
    const asTyped = editorFor(field, earlier).typed();
    if (drafted === undefined || asTyped.kind !== editorFor(field, drafted).typed().kind) {
      return editorFor(field, earlier, typed);
    }
    delete this.#refused[field.name];
    this.#corrected.add(field.name);
    return editorFor(field, drafted, typed ?? asTyped);
  }

  /** What the person has changed. @returns {[string, Typed][]} */
  typed() {
    const changed = [...this.#editors].filter(
      ([name, editor]) => editor.isChanged() || this.#corrected.has(name),
    );
    return changed.map(([name, editor]) => [name, editor.typed()]);
  }

  /** Undefined if a field is wrong. That then says why, and has the focus.
   * @returns {Value | undefined} */
  payload() {
    this.#fault.remove();
    /** @type {Map<string, Value>} */
    const values = new Map();
    for (const [name, editor] of this.#editors) {
      editor.show([], "");
      const earlier = member(this.#refused, name);
      const isKept = !editor.isChanged() && (this.#hasDraft || earlier !== undefined);
      const value = isKept ? earlier : editor.read();
      const hasMask = typeof value === "string" && value.includes(MASK);
      if (hasMask && this.#partlyHidden.includes(name)) editor.show([], STILL_MASKED);
      if (value !== undefined) values.set(name, value);
    }
    if (this.focusFault()) return undefined;
    return this.#editors.has("") ? (values.get("") ?? {}) : Object.fromEntries(values);
  }

  /** @param {Fault[]} faults */
  show(faults) {
    for (const { path, message } of faults) {
      const [name = "", ...rest] = path.map(asText);
      const editor = this.#editors.get(name);
      if (editor) {
        editor.show(rest, message);
      } else {
        this.#fault.textContent = name ? `${name}: ${message}` : message;
        this.#fault.hidden = false;
        this.#holder.append(this.#fault);
      }
    }
  }

  /** Says whether any field shows a fault. */
  focusFault() {
    const field = this.#faultyField();
    if (field) focusInput(field);
    return Boolean(field);
  }

  /** Scroll to the first fault, and leave the focus where the keys work. */
  revealFault() {
    this.#faultyField()?.scrollIntoView({ block: "center" });
  }

  #faultyField() {
    const fault = all("[data-fault]", this.#holder).find((each) => !each.closest("[hidden]"));
    return fault?.parentElement;
  }
}

/** @param {HTMLElement} holder */
export function focusInput(holder) {
  const found = all("[id^=field]:is(input, textarea, select), .add", holder);
  found.find((each) => each.checkVisibility())?.focus();
}
