// Loads questions ahead of the reviewer, so that the next one opens with no wait.

import { post } from "./requests.js";
import { recall, remember } from "./storage.js";

const AHEAD = 30;

export class Supply {
  /** The questions that come next. @type {Question[]} */
  loaded = [];
  /** @type {Set<string>} */
  skipped;
  /** How many were open at the last loading. Undefined before the first. @type {number | undefined} */
  open;
  /** Those that this page has answered. A reply that was on its way may still have them. */
  #answered = new Set();
  #url;
  #reviewer = recall("reviewer") ?? crypto.getRandomValues(new Uint32Array(3)).join("_");

  /** @param {string} url */
  constructor(url) {
    this.#url = url;
    this.skipped = new Set(recall(`skipped ${url}`));
    remember("reviewer", this.#reviewer);
  }

  get isLow() {
    return this.loaded.length < AHEAD * 0.7;
  }

  /** @param {string} id */
  skip(id) {
    remember(`skipped ${this.#url}`, [...this.skipped.add(id)]);
  }

  forgetSkipped() {
    this.skipped.clear();
    remember(`skipped ${this.#url}`, undefined);
  }

  /** @param {string} id */
  noteClosed(id) {
    this.#answered.add(id);
  }

  /** Load more, and renew the claims. What has closed, or has gone to another reviewer, is dropped.
   * @param {() => string[]} inUse The question on the screen, and those with unsaved answers.
   * @param {string} first A question to load before all others. */
  async load(inUse, first = "") {
    const sent = new Set(this.loaded.map((question) => question.id));
    const reply = await post(this.#url, {
      reviewer: this.#reviewer,
      count: Math.max(AHEAD - sent.size, 0),
      in_use: inUse(),
      loaded: [...sent],
      skipped: [...this.skipped],
      first,
    });
    const kept = new Set(reply.kept);
    this.loaded = this.loaded.filter(({ id }) => kept.has(id) || !sent.has(id));
    const known = new Set([...inUse(), ...this.loaded.map((question) => question.id)]);
    for (const question of /** @type {Question[]} */ (reply.questions)) {
      const isSkipped = this.skipped.has(question.id) && question.id !== first;
      if (known.has(question.id) || this.#answered.has(question.id) || isSkipped) continue;
      this.loaded.push(question);
    }
    this.open = Number(reply.open.rawJSON);
  }

  /** Let other reviewers have the questions, but for these. @param {string[]} inUse */
  release(inUse) {
    post(this.#url, { reviewer: this.#reviewer, count: 0, in_use: inUse }, true).catch(
      console.warn,
    );
  }
}
