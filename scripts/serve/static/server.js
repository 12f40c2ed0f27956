// Calls the server, and asks for its key. Every failure becomes an Error whose message a person can read.

const dialog = document.querySelector("#key");

export async function describeModel(signal) {
  return (await call("page/model", { signal })).json();
}

export async function parseFile(file, name, signal) {
  return (await call(`page/documents?${new URLSearchParams({ name })}`, { method: "POST", body: file, signal })).json();
}

/** Yields `{read, total}` while the prompt is read, and then the chunks of a chat completion. */
export async function* complete(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    signal.throwIfAborted();
    if (value === undefined) throw new Error("The connection to the server was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const progress = line.match(/^: read (\d+) of (\d+)/);
      if (progress) yield { read: Number(progress[1]), total: Number(progress[2]) };
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}

async function call(path, options) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    // A header holds bytes, and the server compares those of UTF-8.
    const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
    const response = await fetch(path, { ...options, headers }).catch(() => {
      options.signal.throwIfAborted();
      throw new Error("The server cannot be reached. Check that it is running, and try again.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      if (error && response.status === 413) error.message += ". Remove a file, or start a new chat.";
      throw refusal(error ?? { message: `The server answered with error ${response.status}. Try again shortly.` });
    }
    sessionStorage.setItem("key", await askForKey(Boolean(key)));
  }
}

/** Without the name of the request's field, which means nothing to someone who did not write the request. */
function refusal({ message, param }) {
  return new Error((param ? message.replace(`${param}: `, "") : message).replace(/^th(?=e |is )/, "Th"));
}

async function askForKey(wasRefused) {
  const input = dialog.querySelector("input");
  dialog.querySelector("#key-refused").hidden = !wasRefused;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!dialog.returnValue) throw new Error("This server needs its API key. Send a question to be asked for it again.");
  return input.value.trim();
}
