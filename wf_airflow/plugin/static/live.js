// Keeps the Workflow tab current, and leaves alone what a person is working with.

import { all, inputs } from "./dom.js";
import { fetchPage } from "./requests.js";

let shownStamp = document.getElementById("live")?.dataset.stamp;
/** The parts as the server last sent them, before a person changed them.
 * @type {Map<string, Node>} */
const lastSent = new Map();

/** @param {() => void} onNewList */
export function poll(onNewList) {
  const seconds = Number(all("[data-polls]")[0]?.dataset.polls);
  if (!seconds) return;
  setTimeout(() => {
    // A failed poll is only a late update: the next one follows.
    refresh(onNewList)
      .catch(console.warn)
      .finally(() => poll(onNewList));
  }, seconds * 1000);
}

/** @param {() => void} onNewList */
async function refresh(onNewList) {
  if (document.hidden || document.querySelector("dialog[open]")) return;
  const url = new URL(location.href);
  // The server would choose the view anew, and take away the list that is being read.
  const view = document.getElementById("details")?.dataset.view;
  if (view) url.searchParams.set("view", view);
  const whole = url.href;
  url.searchParams.set("live", "true");
  let page = await fetchPage(url);
  const stamp = page.getElementById("live")?.dataset.stamp;
  if (!stamp || !document.getElementById("live")) {
    const [now, shown] = [page, document].map((each) => each.querySelector(".empty")?.textContent);
    if (stamp || now !== shown) location.reload();
    return;
  }
  const isDue = stamp !== shownStamp || document.querySelector("[data-pending]");
  if (isDue && !isInUse("details")) {
    page = await fetchPage(whole);
    if (!isInUse("details")) {
      shownStamp = stamp;
      if (replace("details", page)) onNewList();
    }
  }
  if (!isInUse("live")) replace("live", page);
}

/** Whether a person is selecting text in this part, or filling something in. @param {string} id */
function isInUse(id) {
  const [part, selection] = [document.getElementById(id), getSelection()];
  if (part?.contains(selection?.anchorNode ?? null) && !selection?.isCollapsed) return true;
  const focused = document.activeElement;
  const isFilling = focused?.matches("[data-form] *, select, #max-cost-value");
  return Boolean(isFilling && part?.contains(focused) && document.hasFocus());
}

/** Says whether the part has changed. @param {string} id @param {Document} page */
function replace(id, page) {
  const [old, sent] = [document.getElementById(id), page.getElementById(id)];
  if (!old || !sent || sent.isEqualNode(lastSent.get(id) ?? old)) return false;
  lastSent.set(id, sent);
  const fresh = document.importNode(sent, true);
  const focused = selectorOf(old.contains(document.activeElement) ? document.activeElement : null);
  const scrolls = all("[id].graph, [id] > .values pre", old).map((each) => each.scrollTop);
  const lefts = all(".graph", old).map((graph) => graph.scrollLeft);
  copyState(old, fresh);
  old.replaceWith(fresh);
  for (const [at, each] of all("[id].graph, [id] > .values pre", fresh).entries()) {
    each.scrollTop = scrolls[at] ?? 0;
  }
  for (const [at, graph] of all(".graph", fresh).entries()) graph.scrollLeft = lefts[at] ?? 0;
  if (focused) all(focused, fresh)[0]?.focus({ preventScroll: true });
  return true;
}

/** @param {Element | null} element */
function selectorOf(element) {
  if (element?.id) return `#${CSS.escape(element.id)}`;
  const [href, holder] = [element?.getAttribute("href"), element?.parentElement?.id];
  if (href) return `[href="${CSS.escape(href)}"]`;
  return holder && element?.matches("summary") ? `#${CSS.escape(holder)} > summary` : null;
}

/** Keep what is ticked, typed or opened. @param {HTMLElement} old @param {HTMLElement} fresh */
function copyState(old, fresh) {
  const byId = new Map(all("[id]", fresh).map((each) => [each.id, each]));
  for (const before of all("details[id], select[id]", old)) {
    const now = byId.get(before.id);
    if (now instanceof HTMLDetailsElement) now.open = before.hasAttribute("open");
    if (now instanceof HTMLSelectElement && "value" in before) now.value = String(before.value);
  }
  for (const before of inputs("input[id]", old)) {
    const now = byId.get(before.id);
    if (now instanceof HTMLInputElement) [now.value, now.checked] = [before.value, before.checked];
  }
}

// A graph may be wider than the page, and then opens at the step that matters.
export function revealSteps() {
  for (const graph of all(".graph")) {
    const step = graph.querySelector("[aria-current]") ?? graph.querySelector(".failed, .waiting");
    if (!step) continue;
    const [inner, outer] = [step.getBoundingClientRect(), graph.getBoundingClientRect()];
    if (inner.right > outer.right) graph.scrollBy(inner.right - outer.right + inner.width / 2, 0);
  }
}
