// What outlasts a refresh. It stays in this browser tab, and goes when that is closed.

import { parse } from "./json.js";

/** @param {string} key @returns {any} */
export function recall(key) {
  const text = sessionStorage.getItem(`wf-${key}`);
  return text === null ? undefined : parse(text);
}

/** Throws if the browser has no room. @param {string} key @param {unknown} value */
export function remember(key, value) {
  if (value === undefined) sessionStorage.removeItem(`wf-${key}`);
  else sessionStorage.setItem(`wf-${key}`, JSON.stringify(value));
}
