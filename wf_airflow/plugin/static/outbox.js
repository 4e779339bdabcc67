// Answers on their way to the server. The last one waits a few seconds, so it can be undone.
// They outlast a refresh, and are sent until the server has said what became of each.

import { messageOf } from "./notice.js";
import { Refused, saveAnswers } from "./requests.js";
import { recall, remember } from "./storage.js";

const UNDO_MS = 4000;
const RETRY_MS = 2000;
const MAX_AT_ONCE = 100;
// Sending again would not help after these.
const FINAL_STATUSES = [403, 404, 413, 422];

/** @typedef {{ id: string, item: string, url: string, outcome: string, payload: Value }} Given */

export class Outbox {
  /** @type {Given[]} */
  #ready;
  /** @type {Given | undefined} */
  undoable;
  /** Why the last try to send has failed. */
  trouble = "";
  #key;
  #onVerdict;
  #onChange;
  #isSending = false;
  #timer = 0;

  /** @param {string} user
   * @param {(given: Given, verdict: Verdict) => void} onVerdict
   * @param {() => void} onChange */
  constructor(user, onVerdict, onChange) {
    this.#key = `outbox ${user}`;
    this.#ready = recall(this.#key) ?? [];
    this.#onVerdict = onVerdict;
    this.#onChange = onChange;
  }

  get unsaved() {
    return this.undoable ? [...this.#ready, this.undoable] : this.#ready;
  }

  /** @param {Given} given */
  add(given) {
    remember(this.#key, [...this.unsaved, given]);
    this.release();
    this.undoable = given;
    this.#timer = setTimeout(() => this.release(), UNDO_MS);
    this.#onChange();
  }

  undo() {
    const given = this.undoable;
    this.undoable = undefined;
    this.#changed();
    return given;
  }

  /** Send all, the last answer too. */
  release() {
    clearTimeout(this.#timer);
    this.#ready = this.unsaved;
    this.undoable = undefined;
    this.#onChange();
    this.#send();
  }

  /** For a page that is closing. If it opens again, it sends them again and learns the result. */
  sendBlindly() {
    for (const [url, given] of Map.groupBy(this.unsaved, (each) => each.url)) {
      saveAnswers(url, given, true).catch(console.warn);
    }
  }

  async #send() {
    const url = this.#ready[0]?.url;
    if (this.#isSending || url === undefined) return;
    this.#isSending = true;
    const batch = this.#ready.filter((each) => each.url === url).slice(0, MAX_AT_ONCE);
    const verdicts = await this.#verdictsOn(url, batch);
    for (const verdict of verdicts) {
      const given = batch.find((each) => each.id === verdict.id);
      this.#ready = this.#ready.filter((each) => each !== given);
      if (given) this.#onVerdict(given, verdict);
    }
    this.#changed();
    if (this.trouble) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    this.#isSending = false;
    this.#send();
  }

  /** @param {string} url @param {Given[]} batch @returns {Promise<Verdict[]>} */
  async #verdictsOn(url, batch) {
    try {
      const { verdicts } = await saveAnswers(url, batch);
      this.trouble = "";
      return verdicts;
    } catch (error) {
      const isFinal = error instanceof Refused && FINAL_STATUSES.includes(error.status);
      const cause = error instanceof Refused ? messageOf(error) : "The server cannot be reached.";
      this.trouble = isFinal ? "" : cause;
      return isFinal ? batch.map(({ id }) => ({ id, result: "refused", cause, faults: [] })) : [];
    }
  }

  #changed() {
    remember(this.#key, this.unsaved);
    this.#onChange();
  }
}
