// Turns what was dropped into documents `{name, text, firstLine, sections, warning}` and pictures `{name, picture}`.

import { parseFile } from "./server.js";

const MOST_FILES = 1000;
const PICTURE_SIDE = 2048; // pixels; no encoder sees more, and a photo would fill the request

/** `{file, name}` for each file among a drop's entries and in its folders, less the hidden ones there. */
export async function filesIn(entries, found = []) {
  const resultOf = (method, owner) => new Promise((resolve, reject) => method.call(owner, resolve, reject));
  for (const entry of entries) {
    if (entry.isFile) {
      found.push({ file: await resultOf(entry.file, entry), name: entry.fullPath.slice(1) });
      if (found.length > MOST_FILES) throw new Error(`That is over ${MOST_FILES} files. Drop a smaller folder.`);
      continue;
    }
    const [reader, inside] = [entry.createReader(), []];
    for (let some; (some = await resultOf(reader.readEntries, reader)).length; ) inside.push(...some);
    inside.sort((one, other) => one.name.localeCompare(other.name, undefined, { numeric: true }));
    await filesIn(inside.filter(({ name }) => !name.startsWith(".")), found);
  }
  return found;
}

export async function openFile({ file, name }, model, signal) {
  if (file.size > model.largest_file) {
    throw new Error(`${name} is over the limit of ${model.largest_file / 1e6} MB for a file.`);
  }
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    if (!model.sees_pictures) throw new Error(`${name} is a picture, and this model reads only text.`);
    return { name, picture: await shrunk(file, name) };
  }
  const parsed = await parseFile(file, name, signal);
  const sections = [];
  let text = "";
  for (const section of parsed.sections) {
    sections.push({ label: section.label, start: text.length });
    text += section.text.normalize(); // as some tokenizers do, which would move the sources
  }
  return { name, text, firstLine: parsed.first_line, sections, warning: parsed.warning };
}

async function shrunk(file, name) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${name} is damaged, or is a kind of picture that this browser cannot open.`);
  });
  const scale = Math.min(PICTURE_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}
