// Requests to the plugin's routes.

import { parse } from "./json.js";

const TIMEOUT_MS = 60_000;

export class Refused extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** With `keepalive`, the request outlasts the page.
 * @param {string} url @param {unknown} body @returns {Promise<any>} */
export async function post(url, body, keepalive = false) {
  const response = await fetch(url, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
    keepalive,
  });
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const reply = isJson ? parse(await response.text()) : undefined;
  if (response.ok && reply) return reply;
  if (response.status === 401) throw new Refused(401, "Sign in to Airflow again, in another tab.");
  throw new Refused(response.status, reply?.detail ?? `The server said ${response.status}.`);
}

/** @param {string} url
 * @param {{ id: string, outcome: string, payload: Value }[]} given
 * @returns {Promise<{ verdicts: Verdict[], note: string | null }>} */
export function saveAnswers(url, given, keepalive = false) {
  const answers = given.map(({ id, outcome, payload }) => ({ interrupt_id: id, outcome, payload }));
  return post(url, { answers }, keepalive);
}

/** @param {string | URL} url */
export async function fetchPage(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Refused(response.status, `The server said ${response.status}.`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}
