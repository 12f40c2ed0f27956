// Writes a chat's turns as messages, and finds a reply's sources in them again.
// A turn is `{files, question, answer, thought, sources, note}`.

export function messagesOf(turns, next) {
  const answers = turns.map((turn) => ({ role: "assistant", content: turn.answer }));
  return [...turns, next].flatMap((_, index, all) => [asked(all, index), ...answers.slice(index, index + 1)]);
}

/** `{file, start, end, place}`: the document or message that holds most of a source. Nothing for a template's words. */
export function locate(source, turns) {
  if (source.picture) return { file: turns.flatMap(picturesOf)[source.picture - 1] };
  if (source.message === null) return undefined;
  const index = Math.floor(source.message / 2);
  const turn = turns[index];
  const titles = source.message % 2 ? "" : titlesOf(turns, index).join("");
  const { text, parts } =
    source.message % 2 ? { text: turn.answer, parts: [{ file: { name: "An earlier answer", text: turn.answer }, at: 0 }] } : layOut(turn);
  const from = unitsIn(titles + text, source.offset) - titles.length;
  const spans = parts.map(({ file, at }) => ({
    file,
    start: Math.max(from - at, 0),
    end: Math.min(from + source.text.length - at, file.text.length),
  }));
  const best = spans.reduce((one, other) => (other.end - other.start > one.end - one.start ? other : one));
  return { ...best, place: placeIn(best.file, best.start) };
}

function picturesOf(turn) {
  return turn.files.filter((file) => file.picture);
}

/** Once a chat has several pictures, a question can name one by its file. */
function titlesOf(turns, index) {
  const several = turns.slice(0, index + 1).flatMap(picturesOf).length > 1;
  return picturesOf(turns[index]).map((file) => (several ? `File: ${file.name.normalize()}\n` : ""));
}

function asked(turns, index) {
  const titles = titlesOf(turns, index);
  const pictures = picturesOf(turns[index]).flatMap((file, at) => [
    ...(titles[at] ? [{ type: "text", text: titles[at] }] : []),
    { type: "image_url", image_url: { url: file.picture } },
  ]);
  return { role: "user", content: [...pictures, { type: "text", text: layOut(turns[index]).text }] };
}

/** A user's message, and where each of its documents and its question begin. */
function layOut({ files, question }) {
  const parts = [];
  let text = "";
  for (const file of files.filter((each) => !each.picture)) {
    text += `File: ${file.name.normalize()}\n\n`;
    parts.push({ file, at: text.length });
    text += `${file.text}\n\n`;
  }
  parts.push({ file: { name: "Your message", text: question }, at: text.length });
  return { text: text + question, parts };
}

/** The server counts characters, of which some take two places in a JavaScript string. */
function unitsIn(text, characters) {
  let units = 0;
  while (characters--) units += text.codePointAt(units) > 0xffff ? 2 : 1;
  return units;
}

function placeIn({ text, sections = [], firstLine }, offset) {
  if (firstLine) return `line ${firstLine + text.slice(0, offset).split("\n").length - 1}`;
  return sections.findLast((section) => section.start <= offset)?.label ?? "";
}
