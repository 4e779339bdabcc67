// The inputs for single values. One that is not changed gives back exactly what it was given.

import { make } from "./dom.js";
import { asText, parse } from "./json.js";

export class InvalidInput extends Error {}

const NUMBER = /^([-+]?)(\d*)(?:\.(\d*))?(?:e([-+]?\d+))?$/i;
export const DATE = /^\d{4}-\d\d-\d\d$/;
export const DATETIME = /^(\d{4}-\d\d-\d\dT\d\d:\d\d(?::\d\d)?)(?:\.\d+)?(Z|[-+]\d\d:\d\d)?$/;

/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Input */

/** @param {FormField} field @param {Value | undefined} start @param {Typed} [typed]
 * @returns {Control} */
export function singleControl(field, start, typed) {
  if (field.kind === "boolean") return checkbox(start === true, typed);
  const input = inputFor(field);
  input.value = start === undefined ? "" : textFor(field, start);
  const first = input.value;
  input.value = typed?.text ?? first;
  const isUnfinished = () => input.validity.badInput;
  const isChanged = () => input.value !== first || isUnfinished();
  const zone = field.kind === "datetime" ? zoneOf(start) : "";
  const unit = make("span", { class: "muted" }, zone === "Z" ? "UTC" : zone);
  return {
    element: zone ? make("div", { class: "row" }, input, unit) : input,
    input,
    isChanged,
    typed: () => ({ text: input.value }),
    read() {
      if (isUnfinished()) throw new InvalidInput("Finish this, or empty it.");
      if (!isChanged()) return start;
      if (field.kind === "text") return input.value;
      return input.value.trim() === "" ? undefined : valueIn(field, input.value.trim(), zone);
    },
  };
}

/** @param {boolean} start @param {Typed} [typed] @returns {Control} */
function checkbox(start, typed) {
  const input = make("input", { type: "checkbox" });
  input.checked = typed ? typed.text === "true" : start;
  return {
    element: input,
    input,
    isChanged: () => input.checked !== start,
    typed: () => ({ text: String(input.checked) }),
    read: () => input.checked,
  };
}

/** @param {FormField} field @returns {Input} */
function inputFor({ kind, choices = [] }) {
  switch (kind) {
    case "text":
    case "json":
      return make("textarea", { rows: "1", class: kind });
    case "date":
      return make("input", { type: "date", max: "9999-12-31" });
    case "datetime":
      return make("input", { type: "datetime-local", step: "1", max: "9999-12-31T23:59:59" });
    case "choice": {
      const options = choices.map((each, at) => make("option", { value: `${at}` }, asText(each)));
      return make("select", {}, make("option", { value: "" }), ...options);
    }
    default:
      return make("input", { type: "text", inputmode: "decimal", autocomplete: "off" });
  }
}

/** @param {FormField} field @param {Value} value */
function textFor(field, value) {
  if (field.kind === "choice") return String(positionOf(field, value));
  if (field.kind === "datetime") return DATETIME.exec(asText(value))?.[1] ?? "";
  return field.kind === "json" ? JSON.stringify(value, null, 2) : asText(value);
}

/** @param {FormField} field @param {Value} value */
export function positionOf({ choices = [] }, value) {
  return choices.findIndex((choice) => JSON.stringify(choice) === JSON.stringify(value));
}

/** A time keeps the zone of its draft. @param {Value | undefined} start */
function zoneOf(start) {
  return typeof start === "string" ? (DATETIME.exec(start)?.[2] ?? "") : "Z";
}

/** @param {FormField} field @param {string} text @param {string} zone @returns {Value | undefined} */
function valueIn(field, text, zone) {
  switch (field.kind) {
    case "choice":
      return field.choices?.[Number(text)];
    case "datetime":
      return `${text.length === 16 ? `${text}:00` : text}${zone}`;
    case "integer":
      if (!/^[-+]?\d+$/.test(text)) throw new InvalidInput("Enter a whole number, in digits only.");
      return JSON.rawJSON(BigInt(text).toString());
    case "number":
      return numberIn(text);
    case "decimal":
      digitsOf(text);
      return String(Number(text)) === text ? JSON.rawJSON(text) : text;
    case "json":
      return jsonIn(text);
    default:
      return text;
  }
}

/** The digits that count, without the zeros at both ends. @param {string} text */
function digitsOf(text) {
  const [, , whole = "", fraction = ""] = NUMBER.exec(text) ?? [];
  if (!whole && !fraction) throw new InvalidInput("Enter a number, such as 1250.75.");
  return (whole + fraction).replace(/^0+|0+$/g, "");
}

/** @param {string} text */
function numberIn(text) {
  if (/^[-+]?\d+$/.test(text)) return JSON.rawJSON(BigInt(text).toString());
  const [digits, number] = [digitsOf(text), Number(text)];
  if (!Number.isFinite(number) || digitsOf(String(number)) !== digits) {
    throw new InvalidInput("This has more digits than can be kept here. Use at most 15.");
  }
  return JSON.rawJSON(Number.isInteger(number) ? number.toExponential() : String(number));
}

/** Text that does not start as JSON does is plain text. @param {string} text @returns {Value} */
function jsonIn(text) {
  try {
    return parse(text);
  } catch {
    if (!/^[[{]/.test(text)) return text;
    throw new InvalidInput("This is not whole JSON. Check its brackets, quotes and commas.");
  }
}
