// The buttons that change a run, such as Start over.

import { inputs, one } from "./dom.js";
import { reloadSaying } from "./notice.js";
import { post } from "./requests.js";

/** @param {string} text @returns {Promise<boolean>} */
function confirmed(text) {
  const dialog = /** @type {HTMLDialogElement} */ (one("#confirm"));
  one("#confirm-text").textContent = text;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

/** What Retry failed items would retry: the ticked ones, or all if none is ticked.
 * @param {HTMLInputElement[]} ticked @param {number} total */
function retrying(ticked, total) {
  const items = ticked.filter((box) => box.dataset.status === "failed").map((box) => box.value);
  if (ticked.length && !items.length) {
    throw new Error("None of the ticked items has failed. Tick failed ones, or none to retry all.");
  }
  const failed = `${total} failed ${total === 1 ? "item" : "items"}`;
  const which = items.length ? `the ${items.length} ticked of the ${failed}` : `the ${failed}`;
  const rows = items.length ? "If you have corrected bad rows in a file, those run too. " : "";
  return { items, question: `Retry ${which}? ${rows}` };
}

/** @param {HTMLElement} button */
export async function act({ dataset }) {
  const ticked = inputs("[name=item]:checked");
  const retry = dataset.failures ? retrying(ticked, Number(dataset.failures)) : undefined;
  const items = retry?.items ?? (dataset.item ? [dataset.item] : ticked.map((box) => box.value));
  if ("items" in dataset && !items.length) throw new Error("Tick the items to restart first.");
  const body = retry || "items" in dataset || "item" in dataset ? { items } : {};
  const cost = dataset.estimate ? ` ${(await post(dataset.estimate, body)).detail}` : "";
  const useCache = /** @type {HTMLInputElement} */ (one("#use-cache"));
  useCache.checked = false;
  one("#cache-choice").hidden = !("offersCache" in dataset);
  if (await confirmed((retry?.question ?? "") + dataset.confirm + cost)) {
    const chosen = useCache.checked ? { use_cache: true } : body;
    reloadSaying((await post(dataset.post ?? "", chosen)).detail);
  }
}

/** @param {HTMLElement} form */
export async function raiseMaxCost(form) {
  const body = { max_cost: inputs("[name=max_cost]", form)[0]?.valueAsNumber };
  reloadSaying((await post(form.dataset.maxCost ?? "", body)).detail);
}
