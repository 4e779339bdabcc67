// The form of an answer. With a draft, the answer has only the fields that were changed.

import { all, make } from "./dom.js";
import { editorFor } from "./editors.js";
import { asText, member } from "./json.js";

const PARTLY_HIDDEN = "A part of this is hidden. If you change it, you replace that part too.";

export class AnswerForm {
  #editors;
  #holder;
  #hasDraft;
  #fault = make("p", { class: "bad", "data-fault": "", tabindex: "-1", hidden: "" });

  /** @param {HTMLElement} holder It is filled with the fields.
   * @param {Pick<Question, "form" | "draft" | "partlyHidden">} question
   * @param {[string, Typed][]} [typed] */
  constructor(holder, { form, draft, partlyHidden }, typed) {
    const kept = new Map(typed);
    const editors = form.map((field) => {
      const shown = partlyHidden.includes(field.name) ? { ...field, hint: PARTLY_HIDDEN } : field;
      return editorFor(shown, member(draft, field.name), kept.get(field.name));
    });
    this.#editors = new Map(editors.map((editor, at) => [form[at]?.name ?? "", editor]));
    this.#holder = holder;
    this.#hasDraft = draft !== null;
    holder.replaceChildren(...editors.map((editor) => editor.element));
  }

  /** What the person has changed. @returns {[string, Typed][]} */
  typed() {
    const changed = [...this.#editors].filter(([, editor]) => editor.isChanged());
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
      const value = this.#hasDraft && !editor.isChanged() ? undefined : editor.read();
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
    const fault = all("[data-fault]", this.#holder).find((each) => each.checkVisibility());
    if (fault) focusInput(fault.parentElement ?? this.#holder);
    return Boolean(fault);
  }
}

/** @param {HTMLElement} holder */
export function focusInput(holder) {
  const found = all("[id^=field]:is(input, textarea, select), .add", holder);
  found.find((each) => each.checkVisibility())?.focus();
}
