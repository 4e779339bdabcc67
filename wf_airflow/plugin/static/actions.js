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

/** @param {HTMLElement} button */
export async function act({ dataset }) {
  const ticked = inputs("[name=item]:checked").map((box) => box.value);
  const items = dataset.item ? [dataset.item] : ticked;
  if ("items" in dataset && !items.length) throw new Error("Tick the items to restart first.");
  const body = "items" in dataset || "item" in dataset ? { items } : {};
  const cost = dataset.estimate ? ` ${(await post(dataset.estimate, body)).detail}` : "";
  const useCache = /** @type {HTMLInputElement} */ (one("#use-cache"));
  useCache.checked = false;
  one("#cache-choice").hidden = !("offersCache" in dataset);
  if (await confirmed(dataset.confirm + cost)) {
    const chosen = useCache.checked ? { use_cache: true } : body;
    reloadSaying((await post(dataset.post ?? "", chosen)).detail);
  }
}

/** @param {HTMLElement} form */
export async function raiseMaxCost(form) {
  const body = { max_cost: inputs("[name=max_cost]", form)[0]?.valueAsNumber };
  reloadSaying((await post(form.dataset.maxCost ?? "", body)).detail);
}
