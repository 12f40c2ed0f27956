// Draws turns, files and documents. Text only ever becomes text nodes.

import { locate } from "./prompt.js";

const BLOCK = 4000; // characters; the browser lays out only the blocks in sight, so a long book opens at once
// A long line of words that runs on into the next. Joined, prose fits a pane of any width; code and tables stay.
const HARD_WRAP = /^(?=.{50,100}$)((?:[^\s=|{}[\]<>]+ {1,2}){7,}[^\s=|{}[\]<>]+)\n(?=[\p{L}\p{Pi}"'(])/gmu;
let opener; // the button that opened the viewer

export const $ = (selector) => document.querySelector(selector);
export const count = (number) => number.toLocaleString("en");

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function drawFile(file, remove) {
  const onclick = (event) => showDocument({ file }, event.currentTarget);
  const button = element(
    "button",
    { type: "button", className: "plain", title: file.name, onclick },
    file.picture && element("img", { src: file.picture, alt: "" }),
    element("span", { className: "name" }, file.name),
  );
  const removal = { type: "button", className: "plain", ariaLabel: `Remove ${file.name}`, onclick: remove };
  return element("li", {}, button, remove && element("button", removal, "×"));
}

/** `turns` are the chat's, in which the turn's sources stand. */
export function drawTurn(turn, turns) {
  const thought = element("p", { className: "thought" }, turn.thought);
  return element(
    "article",
    {},
    element("ul", { className: "files" }, ...turn.files.map((file) => drawFile(file))),
    element("p", { className: "question" }, turn.question),
    element("details", { className: "quiet", hidden: !turn.thought }, element("summary", {}, "Reasoning"), thought),
    element("p", { className: "answer" }, turn.answer),
    turn.note && element("p", { className: "note quiet" }, turn.note),
    turn.sources.length &&
      element("ul", { className: "sources", ariaLabel: "Sources" }, ...turn.sources.map((each) => drawSource(each, turns))),
  );
}

function drawSource(source, turns) {
  const found = locate(source, turns);
  const button = element(
    "button",
    { disabled: !found, onclick: () => showDocument(found, button) },
    element("span", { className: "place" }, found ? [found.file.name, found.place].filter(Boolean).join(", ") : "The model's instructions"),
    element("q", { dir: "auto" }, source.text),
  );
  return element("li", {}, button);
}

/** Runs `change`, and follows the conversation's end unless the reader has scrolled away from it. */
export function following(change) {
  const scroller = $("#scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showDocument({ file, start = 0, end = 0, place = "" }, button) {
  opener?.removeAttribute("aria-current");
  opener = Object.assign(button, { ariaCurrent: "true" });
  $("#viewer-name").textContent = file.name;
  $("#viewer-place").textContent = place;
  $("#viewer").hidden = false;
  button.scrollIntoView({ block: "nearest" }); // the conversation has just been narrowed
  const pane = $("#document");
  pane.replaceChildren(...(file.picture ? [element("img", { src: file.picture, alt: file.name })] : blocks(file, start, end)));
  pane.scrollTop = 0;
  pane.querySelector("mark")?.scrollIntoView({ block: "center" });
  pane.focus({ preventScroll: true });
}

export function closeDocument() {
  $("#viewer").hidden = true;
  $("#document").replaceChildren();
  opener?.removeAttribute("aria-current");
  (opener?.isConnected ? opener : $("#question")).focus();
}

function* blocks({ text, sections = [{ start: 0 }] }, start, end) {
  text = text.replace(HARD_WRAP, "$1 ");
  for (const [number, section] of sections.entries()) {
    if (section.label) yield element("h3", {}, section.label);
    const last = sections[number + 1]?.start ?? text.length;
    for (let from = section.start, to; from < last; from = to) {
      const toBreak = text.slice(from + BLOCK, from + 2 * BLOCK).search(/\n|\s(?=[^\n]*$)|[^\ud800-\udbff]$/);
      to = Math.min(from + BLOCK + toBreak + 1, last);
      const [opens, closes] = [start, end].map((edge) => Math.min(Math.max(edge, from), to));
      const mark = opens < closes && element("mark", {}, text.slice(opens, closes));
      const isNear = from < end + BLOCK && to > start - BLOCK; // laid out now, so that the mark stays where it is put
      yield element("div", { className: isNear ? "near" : "" }, text.slice(from, opens), mark, text.slice(closes, to));
    }
  }
}
