// Shows a value whole, as people read it: names above their values, and lists as lists.

import { make } from "./dom.js";
import { asText, isFields } from "./json.js";

/** @param {Value} value @returns {HTMLElement} */
export function readable(value) {
  const attributes = { class: "readable" };
  if (Array.isArray(value) && value.length) {
    return make("ol", attributes, ...value.map((entry) => make("li", {}, readable(entry))));
  }
  if (isFields(value) && Object.keys(value).length) {
    const pairs = Object.entries(value).map(([name, inner]) =>
      make("div", {}, make("dt", {}, name), make("dd", {}, readable(inner))),
    );
    return make("dl", attributes, ...pairs);
  }
  if (value === null) return make("p", { class: "muted" }, "No value");
  const isEmpty = value === "" || Array.isArray(value) || isFields(value);
  if (isEmpty) return make("p", { class: "muted" }, "Empty");
  return make("p", attributes, asText(value));
}
