// Writes a chat's turns as messages, and finds a reply's sources in them again.
// A turn is `{files, question, answer, thought, sources, note}`.

export function messagesOf(turns, next) {
  return [...turns.flatMap((turn) => [asked(turn), { role: "assistant", content: turn.answer }]), asked(next)];
}

/** `{file, start, end, place}`: the document or message that holds most of a source. Nothing for a template's words. */
export function locate(source, turns) {
  if (source.message === null) return undefined;
  const turn = turns[Math.floor(source.message / 2)];
  const { text, parts } =
    source.message % 2 ? { text: turn.answer, parts: [{ file: { name: "An earlier answer", text: turn.answer }, at: 0 }] } : layOut(turn);
  const from = unitsIn(text, source.offset);
  const spans = parts.map(({ file, at }) => ({
    file,
    start: Math.max(from - at, 0),
    end: Math.min(from + source.text.length - at, file.text.length),
  }));
  const best = spans.reduce((one, other) => (other.end - other.start > one.end - one.start ? other : one));
  return { ...best, place: placeIn(best.file, best.start) };
}

function asked(turn) {
  const pictures = turn.files.filter((file) => file.picture).map((file) => ({ type: "image_url", image_url: { url: file.picture } }));
  return { role: "user", content: [...pictures, { type: "text", text: layOut(turn).text }] };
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
