// Shows a value whole, as people read it: names above their values, and lists as lists.

import { make } from "./dom.js";
import { isFile, shownFile } from "./files.js";
import { asText, isFields } from "./json.js";
import { withLinks } from "./links.js";

/** `route` serves its files. @param {Value} value @returns {HTMLElement} */
export function readable(value, route = "", isLazy = false) {
  if (route && isFile(value)) return shownFile(value, route, isLazy);
  const inner = (/** @type {Value} */ part) => readable(part, route, isLazy);
  const attributes = { class: "readable" };
  if (Array.isArray(value) && value.length) {
    return make("ol", attributes, ...value.map((entry) => make("li", {}, inner(entry))));
  }
  if (isFields(value) && Object.keys(value).length) {
    const pairs = Object.entries(value).map(([name, part]) =>
      make("div", {}, make("dt", {}, name), make("dd", {}, inner(part))),
    );
    return make("dl", attributes, ...pairs);
  }
  if (value === null) return make("p", { class: "muted" }, "No value");
  const isEmpty = value === "" || Array.isArray(value) || isFields(value);
  if (isEmpty) return make("p", { class: "muted" }, "Empty");
  return make("p", attributes, ...withLinks(asText(value)));
}
