// Finding and making elements. Text only ever goes in as text.

const DOUBLE_CLICK_MS = 400;

/** @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children */
export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** @param {string} selector @param {ParentNode} root @returns {HTMLElement[]} */
export function all(selector, root = document) {
  return [...root.querySelectorAll(selector)].filter((each) => each instanceof HTMLElement);
}

/** @param {string} selector @param {ParentNode} root */
export function inputs(selector, root = document) {
  return all(selector, root).filter((each) => each instanceof HTMLInputElement);
}

/** @param {string} selector @param {ParentNode} root */
export function one(selector, root = document) {
  const [found] = all(selector, root);
  if (!found) throw new Error(`The page has no ${selector}. Load it again.`);
  return found;
}

/** @param {string} label @param {(event: MouseEvent) => void} onClick
 * @param {Record<string, string>} attributes */
export function button(label, onClick, attributes = {}) {
  const element = make("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", onClick);
  return element;
}

/** The second click of two lands on whatever has taken the first one's place.
 * A tap does not always count as a second click, so the time counts too.
 * @param {MouseEvent} event @param {number} shownAt When that appeared, by `performance.now()`. */
export function isSecondClick(event, shownAt) {
  return event.detail > 1 || (event.detail === 1 && performance.now() < shownAt + DOUBLE_CLICK_MS);
}

/** @param {string} text */
export function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
