// The line at the top of a page that says how an action went.

import { make, one } from "./dom.js";
import { recall, remember } from "./storage.js";

/** @param {string} text @param {string[]} details @param {boolean} isError */
export function say(text, details = [], isError = false) {
  const notice = one("#notice");
  const list = make("ul", { tabindex: "0" }, ...details.map((each) => make("li", {}, each)));
  notice.replaceChildren(text, ...(details.length ? [list] : []));
  notice.className = isError ? "error" : "note";
  notice.hidden = false;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {Promise<unknown>} work */
export function reporting(work) {
  work.catch((error) => say(messageOf(error), [], true));
}

/** @param {string} text @param {string[]} details */
export function reloadSaying(text, details = []) {
  remember("notice", [text, details]);
  location.reload();
}

/** Add to what the page says already. @param {string} text @param {Node} [detail] */
export function sayAlso(text, detail) {
  const notice = one("#notice");
  if (notice.hidden) say("");
  notice.append(make("p", {}, text), ...(detail ? [detail] : []));
}

export function sayWhatWasKept() {
  const kept = recall("notice");
  if (kept) say(kept[0], kept[1]);
  remember("notice", undefined);
}
