// The open chat, and what each action does to it. Actions run one after another, so none sees another half done.

import { filesIn, openFile } from "./files.js";
import { messagesOf } from "./prompt.js";
import { complete, describeModel } from "./server.js";
import { deleteChat, listChats, loadChat, onChangeInOtherTab, saveChat } from "./store.js";
import { $, closeDocument, count, drawFile, drawTurn, element, following } from "./view.js";

const input = $("#question");
let model;
let chat = newChat();
let asking; // the turn in progress, which joins the chat when it ends
let queue = Promise.resolve();
let work = new AbortController(); // of every queued action
let reading = new AbortController(); // of reading files ahead of their question

/** `files` wait for the next question. `tokens` counts the turns, and `tokensAhead` those files too. */
function newChat(id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)) {
  return { id, turns: [], files: [], tokens: 0, tokensAhead: 0 };
}

function enqueue(action) {
  const { signal } = work;
  queue = queue.then(() => action(signal)).catch(report).finally(showActivity);
}

function stop() {
  work.abort();
  work = new AbortController();
}

function report(error) {
  if (error.name === "AbortError") return;
  following(() => {
    $("#problems").hidden = false;
    $("#problems ul").append(element("li", {}, error.message));
  });
}

function clearProblems() {
  $("#problems").hidden = true;
  $("#problems ul").replaceChildren();
}

/** With no `done`, the bar only shows that something goes on. With no label, nothing does. */
function showActivity(label, done) {
  following(() => ($("#activity").hidden = !label));
  $("#activity-label").textContent = label;
  if (done === undefined) $("#progress").removeAttribute("value");
  else $("#progress").value = done;
  if (!label && !asking && document.activeElement === $("#stop")) input.focus();
  $("#stop").hidden = !label && !asking;
}

function showProgress({ read, total }) {
  showActivity(`Reading: ${count(read)} of ${count(total)} tokens`, read / total);
  showArchive(read);
}

function showArchive(tokens) {
  const room = model?.archive_tokens;
  $("#archive").hidden = !room;
  if (!room) return;
  $("#fill").value = tokens / room;
  $("#fill-label").textContent =
    tokens > room
      ? `Archive full: the first ${count(tokens - room)} tokens can no longer be recalled`
      : `Archive: ${count(tokens)} of ${count(room)} tokens`;
}

function showState() {
  following(() => {
    $("#welcome").hidden = Boolean(asking || chat.turns.length);
    $("#pending").replaceChildren(...(asking ? [] : chat.files.map((file) => drawFile(file, () => removeFile(file)))));
  });
  $("#send").disabled = Boolean(asking);
  showArchive(chat.tokensAhead || chat.tokens);
}

/** A question stays in the draft until it is answered, so that a failure or a reload gives it back. */
function keepDraft() {
  sessionStorage.setItem(`draft ${chat.id}`, [asking?.question, input.value].filter(Boolean).join("\n\n"));
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

async function connect(signal) {
  if (model) return;
  model = await describeModel(signal);
  $("#model").textContent = model.name;
  if (model.sees_pictures) $("#kinds").prepend("Pictures, ");
  showState();
}

async function open(id) {
  chat = (await loadChat(id).catch(report)) ?? newChat(id);
  input.disabled = false;
  $("#turns").replaceChildren(...chat.turns.map((turn) => drawTurn(turn, chat.turns)));
  closeDocument();
  setInput(sessionStorage.getItem(`draft ${id}`) ?? "");
  showState();
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

function addFiles(arriving) {
  clearProblems();
  reading.abort();
  enqueue(async (signal) => {
    const dropped = await arriving;
    await connect(signal);
    for (const each of dropped) {
      if (signal.aborted) break;
      showActivity(`Opening ${each.name}`);
      await openFile(each, model, signal).then(attach).catch(report);
    }
    await saveChat(chat).catch(report);
    await readAhead(signal);
  });
}

function attach(file) {
  const held = [...chat.turns.flatMap((turn) => turn.files), ...chat.files];
  if (held.some(({ name, text, picture }) => name === file.name && text === file.text && picture === file.picture)) {
    throw new Error(`${file.name} is in this chat already.`);
  }
  if (file.warning) report(new Error(file.warning));
  chat.files.push(file);
  chat.tokensAhead = 0;
  showState();
}

function removeFile(file) {
  clearProblems();
  reading.abort();
  input.focus();
  enqueue(async (signal) => {
    Object.assign(chat, { files: chat.files.filter((each) => each !== file), tokensAhead: 0 });
    showState();
    await saveChat(chat).catch(report);
    await readAhead(signal);
  });
}

/** The server keeps snapshots near the end of any prompt, so the real question will resume after the files. */
async function readAhead(signal) {
  if (!chat.files.length || chat.tokensAhead) return;
  reading = new AbortController();
  const request = { messages: messagesOf(chat.turns, { files: chat.files, question: "?" }), max_tokens: 1 };
  showActivity("Reading");
  try {
    for await (const event of complete(request, AbortSignal.any([signal, reading.signal]))) {
      if (event.total) showProgress(event);
      if (event.usage) chat.tokensAhead = event.usage.prompt_tokens;
    }
  } finally {
    showArchive(chat.tokensAhead || chat.tokens);
  }
  await saveChat(chat);
}

function ask(question) {
  const turn = (asking = { files: chat.files, question, answer: "", thought: "", sources: [] });
  const article = Object.assign(drawTurn(turn), { ariaBusy: "true" });
  clearProblems();
  setInput("");
  $("#turns").append(article);
  showState();
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
  enqueue(async (signal) => {
    turn.files = chat.files; // with those that were still being opened
    article.firstChild.replaceWith(drawTurn(turn).firstChild);
    let ended = true;
    await answer(turn, article, signal).catch((error) => {
      report(error);
      ended = false;
      turn.note = signal.aborted ? "Stopped." : "This reply was cut short.";
    });
    const isKept = ended || turn.answer;
    if (isKept) {
      Object.assign(chat, { turns: [...chat.turns, turn], files: [], tokensAhead: 0 });
      await saveChat(chat).catch(report);
    } else {
      setInput([question, input.value].filter(Boolean).join("\n\n"));
    }
    asking = undefined;
    keepDraft();
    following(() => (isKept ? article.replaceWith(drawTurn(turn, chat.turns)) : article.remove()));
    showState();
  });
}

async function answer(turn, article, signal) {
  showActivity("Reading");
  await connect(signal);
  for await (const event of complete({ messages: messagesOf(chat.turns, turn) }, signal)) {
    if (event.total) showProgress(event);
    if (event.usage) chat.tokens = event.usage.total_tokens;
    turn.sources = event.sources ?? turn.sources;
    const { delta, finish_reason } = event.choices?.[0] ?? {};
    if (finish_reason === "length") turn.note = "The reply reached its length limit.";
    if (!delta?.content && !delta?.reasoning) continue;
    chat.tokens = Math.max(chat.tokens, chat.tokensAhead); // a stopped reply brings no count
    showActivity();
    following(() => {
      article.querySelector(".answer").textContent = turn.answer += delta.content ?? "";
      article.querySelector(".thought").textContent = turn.thought += delta.reasoning ?? "";
      article.querySelector("details").hidden = !turn.thought;
    });
  }
}

async function showChats() {
  const rows = (await listChats()).map(({ id, title, updated }) => {
    const onclick = async () => {
      if (!confirm(`Delete "${title}" and its files from this browser?`)) return;
      if (id === chat.id) stop();
      await (id === chat.id && queue); // a stopped reply is saved
      await deleteChat(id).then(showChats).catch(report);
      if (id === chat.id) location.replace(`#${newChat().id}`);
    };
    return element(
      "li",
      {},
      element("a", { href: `#${id}`, ariaCurrent: id === chat.id ? "page" : null, onclick: () => $("#chats").close() }, title),
      element("span", { className: "quiet" }, new Date(updated).toLocaleDateString(undefined, { dateStyle: "medium" })),
      element("button", { className: "plain", ariaLabel: `Delete ${title}`, onclick }, "Delete"),
    );
  });
  $("#chats ul").replaceChildren(...rows);
  $("#chats").showModal();
}

const named = (files) => [...files].map((file) => ({ file, name: file.name }));
const hasFiles = (event) => event.dataTransfer.types.includes("Files");

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  input.focus();
  if (!asking && !input.disabled && input.value.trim()) ask(input.value.trim().toWellFormed().normalize());
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
input.oninput = () => {
  following(fitInput);
  keepDraft();
};
input.onpaste = (event) => {
  // A word processor puts a picture of its text on the clipboard too.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  addFiles(named(event.clipboardData.files));
};
$("#attach").onclick = $("#choose").onclick = () => $("#picker").click();
$("#picker").onchange = ({ target }) => {
  addFiles(named(target.files));
  target.value = "";
  input.focus();
};
$("#stop").onclick = stop;
$("#dismiss").onclick = () => {
  clearProblems();
  input.focus();
};
$("#close-viewer").onclick = closeDocument;
$("#new-chat").onclick = () => (location.hash = newChat().id);
$("#show-chats").onclick = () => showChats().catch(report);
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("dialog[open]")) ($("#viewer").hidden ? stop : closeDocument)();
};
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  $("#drop").hidden = false;
};
document.ondragleave = () => ($("#drop").hidden = true);
document.ondrop = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  $("#drop").hidden = true;
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  addFiles(entries.some((entry) => entry.isDirectory) ? filesIn(entries) : named(event.dataTransfer.files));
  input.focus();
};
window.onhashchange = () => {
  input.disabled = true;
  stop();
  clearProblems();
  enqueue(start);
};
onChangeInOtherTab((id) => enqueue(() => id === chat.id && !asking && open(id)));

/** The address names the chat; with none, the latest opens. */
async function start(signal) {
  const id = location.hash.slice(1) || ((await listChats().catch(() => []))[0] ?? chat).id;
  history.replaceState(null, "", `#${id}`);
  await open(id);
  await connect(signal);
}

enqueue(start);
