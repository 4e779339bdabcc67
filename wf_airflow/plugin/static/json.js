// JSON in which every number keeps its digits. JavaScript's own numbers would round them.

/** @param {string} text @returns {any} */
export function parse(text) {
  /** @type {(key: string, value: unknown, context?: { source: string }) => unknown} */
  const keepDigits = (_key, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
  return JSON.parse(text, keepDigits);
}

/** @param {unknown} value @returns {value is Fields} */
export function isFields(value) {
  return (
    typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value)
  );
}

/** A name such as "constructor" must not find what every object has.
 * @param {Value | undefined} value @param {string} name */
export function member(value, name) {
  return isFields(value) && Object.hasOwn(value, name) ? value[name] : undefined;
}

/** @param {Value} value */
export function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}
