// Shows a file: as a picture, as the pictures of its pages, as audio, or only for download.

import { button, make } from "./dom.js";
import { asText, isFields } from "./json.js";

const PICTURE = /^image\/(png|jpeg|gif|webp|avif|bmp|svg\+xml)$/;
const PAGED = ["application/pdf", "image/tiff"];
const ZOOMS = [100, 150, 200, 300, 450];
// A file's later pages are loaded only as they are scrolled to.
const PAGES_AHEAD = 2;

/** @param {Value | undefined} value @returns {value is Fields} */
export function isFile(value) {
  const keys = ["$file", "media_type", "name", "url"];
  return isFields(value) && keys.every((key) => typeof value[key] === "string");
}

/** @param {Value | undefined} value @returns {Fields[]} */
export function filesIn(value) {
  if (isFile(value)) return [value];
  return Array.isArray(value) || isFields(value) ? Object.values(value).flatMap(filesIn) : [];
}

/** It starts to load at once, also while it is not on the page, unless `isLazy`.
 * @param {Fields} file @param {string} route */
export function shownFile(file, route, isLazy = false) {
  const [name, type] = [String(file.name), String(file.media_type)];
  const url = `${route}&checksum=${encodeURIComponent(String(file.$file))}`;
  const facts = make("span", { class: "grow muted" }, sizeOf(file.size ?? null));
  const link = make("a", { href: url, download: name, title: `Download ${name}` }, name);
  const caption = make("figcaption", { class: "row" }, link, facts);
  const figure = make("figure", { class: "file" }, caption);
  const say = (/** @type {string} */ text) => figure.append(make("p", { class: "muted" }, text));

  function fail() {
    caption.replaceChildren(link, facts);
    figure.replaceChildren(caption);
    say("This file cannot be shown here.");
  }

  /** @param {string[]} urls */
  function showPictures(urls) {
    const pictures = urls.map((src, at) => {
      const alt = urls.length > 1 ? `${name}, page ${at + 1}` : name;
      const loading = at < PAGES_AHEAD && !isLazy ? "eager" : "lazy";
      const picture = make("img", { alt, loading, src });
      picture.addEventListener("error", fail);
      return picture;
    });
    const sheet = make("div", { class: "sheet" }, ...pictures);
    const attributes = { class: "viewer", tabindex: "0", role: "group", "aria-label": name };
    figure.append(make("div", attributes, sheet));
    caption.append(...zoomButtons(sheet, name));
  }

  async function showPages() {
    const { shown, all } = await (await loaded(`${url}&part=pages`)).json();
    if (!shown) return fail();
    facts.append(` · ${all} ${all === 1 ? "page" : "pages"}`);
    showPictures(Array.from({ length: shown }, (_, at) => `${url}&part=${at}`));
    if (shown < all) say(`These are the first ${shown} pages. Download the file for the rest.`);
  }

  /** It is loaded whole, as a player can seek only then. */
  async function showAudio() {
    const src = URL.createObjectURL(await (await loaded(url)).blob());
    const audio = make("audio", { controls: "", src, "aria-label": name });
    audio.addEventListener("error", fail);
    figure.append(audio);
  }

  if (PICTURE.test(type)) showPictures([url]);
  else if (PAGED.includes(type)) showPages().catch(fail);
  else if (type.startsWith("audio/") && isLazy) {
    const play = button("Listen", () =>
      showAudio()
        .catch(fail)
        .finally(() => play.remove()),
    );
    figure.append(play);
  } else if (type.startsWith("audio/")) showAudio().catch(fail);
  return figure;
}

/** Frees the memory of the audio in a part of the page that is no longer needed.
 * @param {ParentNode} part */
export function release(part) {
  for (const audio of part.querySelectorAll("audio")) URL.revokeObjectURL(audio.src);
}

/** @param {string} url */
async function loaded(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`The server said ${response.status}.`);
  return response;
}

/** @param {HTMLElement} sheet @param {string} name */
function zoomButtons(sheet, name) {
  let level = 0;
  /** What is in the middle of the view stays there. @param {number} step */
  function zoom(step) {
    const [view, before] = [sheet.parentElement, sheet.offsetWidth];
    level = Math.min(Math.max(level + step, 0), ZOOMS.length - 1);
    sheet.style.width = `${ZOOMS[level]}%`;
    if (!view) return;
    const grown = sheet.offsetWidth / before - 1;
    const [x, y] = [view.scrollLeft + view.clientWidth / 2, view.scrollTop + view.clientHeight / 2];
    view.scrollBy(x * grown, y * grown);
  }
  return [
    button("−", () => zoom(-1), { "aria-label": `Zoom out of ${name}` }),
    button("+", () => zoom(1), { "aria-label": `Zoom into ${name}` }),
  ];
}

/** @param {Value} size */
function sizeOf(size) {
  const bytes = Number(asText(size));
  if (Number.isNaN(bytes)) return "";
  return bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} KB` : `${(bytes / 1e6).toFixed(1)} MB`;
}
