// What a person has typed for one question, and why it was refused. It belongs to the question, so
// the queue and every list of this browser tab show the same.

import { recall, remember } from "./storage.js";

export const USER = document.querySelector("[data-user]")?.getAttribute("data-user") ?? "";

/** @param {string} id @returns {[string, Typed][] | undefined} */
export const typedFor = (id) => recall(`typed ${USER} ${id}`);

/** @param {string} id @param {[string, Typed][]} typed */
export function keepTyped(id, typed) {
  remember(`typed ${USER} ${id}`, typed.length ? typed : undefined);
}

/** @param {string} id @returns {Fault[] | undefined} */
export const faultsOf = (id) => recall(`faults ${USER} ${id}`);

/** @param {string} id @param {Fault[]} [faults] */
export function keepFaults(id, faults) {
  remember(`faults ${USER} ${id}`, faults);
}

/** A refused answer is kept with its faults, and any other is forgotten.
 * @param {Verdict} verdict */
export function settle({ id, result, faults }) {
  keepFaults(id, result === "refused" ? faults : undefined);
  if (result !== "refused") keepTyped(id, []);
}
