// Loads questions ahead of the reviewer, so that the next one opens with no wait.

import { post } from "./requests.js";
import { recall, remember } from "./storage.js";

const AHEAD = 30;

export class Supply {
  /** The questions that come next. @type {Question[]} */
  loaded = [];
  /** @type {Set<string>} */
  skipped;
  /** How many were open at the last loading: for this reviewer, for other assignees, and in DAGs
   * where this reviewer may not answer. Undefined before the first.
   * @type {{ open: number, forOthers: number, notPermitted: number } | undefined} */
  counts;
  /** Those that this page has answered. A reply that was on its way may still have them. */
  #answered = new Set();
  /** Those that the server has said are not open. A run that is retried opens them again. */
  #closed = new Set();
  /** Those of this page's questions that the last count includes. @type {Set<string>} */
  #counted = new Set();
  /** When each loaded question's deadline passes. @type {Map<string, number>} */
  #deadlines = new Map();
  #hasOtherReviewers = false;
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

  /** Whether another reviewer may have taken a loaded question over, as none is free. */
  get isContested() {
    return this.#hasOtherReviewers && this.isLow;
  }

  /** @param {string} id */
  hasClosed(id) {
    const isLate = Date.now() >= (this.#deadlines.get(id) ?? Infinity);
    return isLate || this.#closed.has(id) || this.#answered.has(id);
  }

  /** The next question, which stays in `loaded`. */
  peek() {
    this.loaded = this.loaded.filter(({ id }) => !this.hasClosed(id));
    return this.loaded[0];
  }

  /** How many are open, less those that are answered here. @param {string[]} unsaved */
  left(unsaved) {
    const gone = [...this.#counted].filter((id) => this.hasClosed(id) || unsaved.includes(id));
    return (this.counts?.open ?? 0) - gone.length;
  }

  /** @param {string} id */
  skip(id) {
    remember(`skipped ${this.#url}`, [...this.skipped.add(id)]);
  }

  /** @param {string} id */
  noteAnswered(id) {
    this.#answered.add(id);
  }

  forgetSkipped() {
    this.skipped.clear();
    remember(`skipped ${this.#url}`, undefined);
  }

  /** Load more, and renew the claims. What has closed, or has gone to another reviewer, is dropped.
   * @param {() => string[]} inUse The question on the screen, and those with unsaved answers.
   * @param {{ first?: string, opens?: string, onlyLooks?: boolean }} how `first` is a question to
   * load before all others. `opens` is the loaded one that will be opened, if it is still there. */
  async load(inUse, { first = "", opens = "", onlyLooks = false }) {
    const sent = new Set(this.loaded.map((question) => question.id));
    const asked = [...inUse(), ...sent, ...this.skipped];
    const reply = await post(this.#url, {
      reviewer: this.#reviewer,
      count: onlyLooks ? 0 : Math.max(AHEAD - sent.size, 0),
      in_use: inUse(),
      loaded: [...sent],
      skipped: [...this.skipped],
      first,
      opens,
      only_looks: onlyLooks,
    });
    this.#counted = new Set(reply.stillOpen);
    for (const id of asked) {
      if (this.#counted.has(id)) this.#closed.delete(id);
      else this.#closed.add(id);
    }
    for (const id of this.#closed) this.skipped.delete(id);
    const kept = new Set(reply.kept);
    this.loaded = this.loaded.filter(({ id }) => kept.has(id) || !sent.has(id));
    this.#add(reply.questions, inUse(), first);
    this.#hasOtherReviewers = reply.hasOtherReviewers;
    this.counts = {
      open: Number(reply.open.rawJSON),
      forOthers: Number(reply.forOthers.rawJSON),
      notPermitted: Number(reply.notPermitted.rawJSON),
    };
  }

  /** @param {Question[]} questions @param {string[]} inUse @param {string} first */
  #add(questions, inUse, first) {
    const known = new Set([...inUse, ...this.loaded.map((question) => question.id)]);
    for (const question of questions) {
      const { id, msLeft } = question;
      this.#counted.add(id);
      if (msLeft) this.#deadlines.set(id, Date.now() + Number(msLeft.rawJSON));
      if (known.has(id) || this.#answered.has(id) || (this.skipped.has(id) && id !== first))
        continue;
      this.#closed.delete(id);
      this.skipped.delete(id);
      this.loaded.push(question);
    }
  }

  /** Let other reviewers have the questions, but for these. @param {string[]} inUse */
  release(inUse) {
    post(this.#url, { reviewer: this.#reviewer, count: 0, in_use: inUse }, true).catch(
      console.warn,
    );
  }
}
