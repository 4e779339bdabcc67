// Makes the web links in a text clickable. Nothing is loaded until a person clicks one.

import { make } from "./dom.js";

const LINK = /(https?:\/\/[^\s<>"]*[^\s<>".,;:!?)\]}'])/i;

/** @param {string} text @returns {(Node | string)[]} */
export function withLinks(text) {
  // One that ends in "…" has been cut short.
  const isLink = (/** @type {string} */ part) => !part.endsWith("…") && URL.canParse(part);
  return text.split(LINK).map((part, at) => (at % 2 && isLink(part) ? linkTo(part) : part));
}

/** @param {string} href */
function linkTo(href) {
  const attributes = { href, target: "_blank", rel: "noopener noreferrer" };
  const link = make("a", { ...attributes, class: "web" }, href);
  link.addEventListener("click", (event) => {
    // Airflow's frame may not open a tab, so the page around it does.
    const outer = window.frameElement?.ownerDocument;
    if (!outer) return;
    event.preventDefault();
    Object.assign(outer.createElement("a"), attributes).click();
  });
  return link;
}
