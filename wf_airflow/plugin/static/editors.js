// The editor of one field, which may hold an object or a list with editors of its own.

import { button, make } from "./dom.js";
import { DATE, DATETIME, InvalidInput, positionOf, singleControl } from "./inputs.js";
import { asText, isFields, member } from "./json.js";

// A longer list is edited as JSON.
const MAX_ENTRIES = 200;
const MAX_WAS = 2000;

let lastId = 0;

/** @param {FormField} given @param {Value | undefined} drafted @param {Typed} [kept]
 * @param {HTMLElement[]} [actions] Buttons beside its label.
 * @returns {Editor} */
export function editorFor(given, drafted, kept, actions = []) {
  const start = drafted === undefined ? given.default : drafted;
  const field = fitted(given, start);
  const typed = kept?.kind === field.kind ? kept : undefined;
  const control = controlFor(field, start ?? undefined, typed);
  const id = `field-${++lastId}`;
  const noValue = make("input", { type: "checkbox", "aria-label": `${field.label} has no value` });
  noValue.checked = typed?.isNull ?? start === null;
  const mark = make("span", { class: "badge retried" }, "changed");
  const was = make("small", { class: "was", tabindex: "0" }, `Was: ${wasText(start)}`);
  const hint = make("small", { id: `${id}-hint` }, hintOf(field));
  const fault = make("p", { id: `${id}-fault`, class: "bad", "data-fault": "" });
  const label = control.input
    ? make("label", { for: id }, field.label)
    : make("span", { id: `${id}-label` }, field.label);
  const nullBox = field.nullable ? [make("label", { class: "muted" }, noValue, "No value")] : [];
  const top = make("div", { class: "row" }, label, mark, make("span", { class: "grow" }));
  top.append(...nullBox, ...actions);
  const element = control.input
    ? make("div", { class: "field" })
    : make("fieldset", { class: "field", "aria-labelledby": label.id });
  element.append(top, hint, control.element, fault, was);
  control.input?.setAttribute("id", id);
  control.input?.setAttribute("aria-describedby", `${hint.id} ${fault.id}`);

  const isChanged = () =>
    noValue.checked !== (start === null) || (!noValue.checked && control.isChanged());

  /** @param {string} message */
  function showFault(message) {
    fault.textContent = message;
    fault.hidden = !message;
    control.input?.setAttribute("aria-invalid", String(Boolean(message)));
  }

  function update() {
    const isMarked = drafted !== undefined && isChanged();
    element.classList.toggle("changed", isMarked);
    mark.hidden = !isMarked;
    was.hidden = !isMarked || !control.input;
    hint.hidden = !hint.textContent;
    control.element.hidden = noValue.checked && !control.input;
    showFault("");
  }

  /** @returns {Value | undefined} */
  function read() {
    if (noValue.checked) return null;
    const value = control.read();
    if (value !== undefined) return value;
    // "No value" was offered and is not ticked, so the text is meant to be empty.
    if (field.kind === "text" && field.nullable && (field.required || start === null)) return "";
    if (field.required || drafted !== undefined) {
      throw new InvalidInput(`Fill this in${field.nullable ? ", or tick No value" : ""}.`);
    }
    return undefined;
  }

  element.addEventListener("input", ({ target }) => {
    if (target === control.input) noValue.checked = false;
    update();
  });
  update();
  return {
    element,
    isChanged,
    typed: () => ({ kind: field.kind, isNull: noValue.checked, ...control.typed() }),
    read() {
      showFault("");
      try {
        return read();
      } catch (error) {
        if (!(error instanceof InvalidInput)) throw error;
        showFault(error.message);
        return undefined;
      }
    },
    show([name, ...rest], message) {
      const inner = name === undefined || noValue.checked ? undefined : control.inner?.(name);
      if (inner) inner.show(rest, message);
      else showFault(name === undefined ? message : `${[name, ...rest].join(" › ")}: ${message}`);
    },
  };
}

/** @param {Value | undefined} start */
function wasText(start) {
  if (start === undefined || start === null) return "no value";
  return start === "" ? "empty" : asText(start).slice(0, MAX_WAS);
}

/** @param {FormField} field */
function hintOf({ hint, kind }) {
  return hint || (kind === "json" ? "JSON, or plain text" : "");
}

/** The field, as its value needs it. A value that its input cannot show is edited as JSON.
 * @param {FormField} field @param {Value | undefined} value @returns {FormField} */
function fitted(field, value) {
  if (value === undefined || value === null) {
    const nullable = Boolean(field.nullable) || value === null;
    return { ...field, nullable, kind: field.kind === "any" ? "json" : field.kind };
  }
  if (field.kind === "any") return fieldLike(field, value);
  return canShow(field, value) ? field : { ...field, kind: "json" };
}

/** @param {FormField} field @param {Value} value @returns {FormField} */
function fieldLike(field, value) {
  if (isFields(value) && Object.keys(value).length) {
    /** @type {FormField[]} */
    const fields = Object.keys(value).map((name) => ({ name, label: name, kind: "any" }));
    return { ...field, kind: "object", fields };
  }
  /** @type {Kind[]} */
  const kinds = ["text", "boolean", "number", "list"];
  return { ...field, kind: kinds.find((kind) => canShow({ ...field, kind }, value)) ?? "json" };
}

/** @param {FormField} field @param {Value} value */
function canShow(field, value) {
  switch (field.kind) {
    case "text":
      return typeof value === "string";
    case "boolean":
      return typeof value === "boolean";
    case "integer":
    case "number":
      return JSON.isRawJSON(value);
    case "decimal":
      // `float | str` has the same schema as a `Decimal`, but only that is drafted as such text.
      return typeof value === "string" && value.trim() !== "" && !Number.isNaN(Number(value));
    case "date":
      return typeof value === "string" && DATE.test(value);
    case "datetime":
      return typeof value === "string" && DATETIME.test(value);
    case "choice":
      return positionOf(field, value) >= 0;
    case "list":
      return Array.isArray(value) && value.length <= MAX_ENTRIES;
    case "object":
      return isFields(value);
    default:
      return true;
  }
}

/** @param {FormField} field @param {Value | undefined} start @param {Typed} [typed] */
function controlFor(field, start, typed) {
  if (field.kind === "object") return objectControl(field, start, typed);
  if (field.kind === "list") return listControl(field, Array.isArray(start) ? start : null, typed);
  return singleControl(field, start, typed);
}

/** @param {FormField} field @param {Value | undefined} start @param {Typed} [typed]
 * @returns {Control} */
function objectControl({ fields = [], required, nullable }, start, typed) {
  const kept = new Map(typed?.fields);
  const editors = new Map(
    fields.map((each) => [
      each.name,
      editorFor(each, member(start, each.name), kept.get(each.name)),
    ]),
  );
  const isChanged = () => editors.values().some((editor) => editor.isChanged());
  return {
    element: make("div", { class: "group" }, ...editors.values().map((each) => each.element)),
    isChanged,
    typed: () => ({ fields: [...editors].map(([name, editor]) => [name, editor.typed()]) }),
    inner: (name) => editors.get(name),
    read() {
      if (!isChanged() && (start !== undefined || !(required || nullable))) return start;
      // What the form does not show stays as it was.
      const values = new Map(isFields(start) ? Object.entries(start) : []);
      for (const [name, editor] of editors) {
        const value = start === undefined || editor.isChanged() ? editor.read() : undefined;
        if (value !== undefined) values.set(name, value);
      }
      return Object.fromEntries(values);
    },
  };
}

/** @param {FormField} field @param {Value[] | null} start @param {Typed} [typed]
 * @returns {Control} */
function listControl(field, start, typed) {
  /** @type {Map<Editor, string | null>} */
  const entries = new Map();
  const element = make("div", { class: "group" });
  const changed = () => element.dispatchEvent(new Event("input", { bubbles: true }));
  const adding = button("Add", addEmpty, { class: "add", "aria-label": `Add to ${field.label}` });
  let count = 0;

  /** @param {string | null} position @param {Typed} [kept] */
  function add(position, kept) {
    const label = `${field.label} ${++count}`;
    const like = field.entry ?? { name: "", label, kind: "any" };
    const model = position === null && like.kind === "any" ? fitted(like, start?.[0]) : like;
    const remove = button("Remove", removeIt, { "aria-label": `Remove ${label}` });
    const drafted = position === null ? undefined : start?.[Number(position)];
    const editor = editorFor({ ...model, label, required: true }, drafted, kept, [remove]);
    function removeIt() {
      entries.delete(editor);
      editor.element.remove();
      adding.focus();
      changed();
    }
    entries.set(editor, position);
    adding.before(editor.element);
    return editor;
  }

  function addEmpty() {
    const input = add(null).element.querySelector("[id^=field]:is(input, textarea, select)");
    if (input instanceof HTMLElement) input.focus();
    changed();
  }

  element.append(adding);
  if (typed?.entries) for (const [position, kept] of typed.entries) add(position, kept);
  else for (const position of start?.keys() ?? []) add(String(position));
  const isChanged = () =>
    entries.size !== (start?.length ?? 0) ||
    entries.entries().some(([editor, position]) => position === null || editor.isChanged());
  return {
    element,
    isChanged,
    typed: () => ({ entries: [...entries].map(([editor, at]) => [at, editor.typed()]) }),
    inner: (name) => [...entries.keys()][Number(name)],
    read() {
      if (!isChanged() && (start || !(field.required || field.nullable))) return start ?? undefined;
      return [...entries.keys()].map((editor) => editor.read() ?? null);
    },
  };
}
