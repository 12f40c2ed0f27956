// Keeps chats in the browser. IndexedDB, since one book is more than localStorage holds.

const otherTabs = new BroadcastChannel("chats");
let database;

export const loadChat = (id) => transact("readonly", (chats) => chats.get(id));

export async function saveChat(chat) {
  const entry = { id: chat.id, title: titleOf(chat), updated: Date.now() };
  await transact("readwrite", (chats, list) => [chats.put(chat), list.put(entry)]);
  otherTabs.postMessage(chat.id);
}

export async function deleteChat(id) {
  await transact("readwrite", (chats, list) => [chats.delete(id), list.delete(id)]);
  otherTabs.postMessage(id);
}

/** `{id, title, updated}` of each, the latest first. */
export async function listChats() {
  return (await transact("readonly", (_, list) => list.getAll())).sort((one, other) => other.updated - one.updated);
}

export function onChangeInOtherTab(listener) {
  otherTabs.onmessage = ({ data }) => listener(data);
}

function titleOf({ turns, files }) {
  return (turns[0]?.question ?? files[0]?.name ?? "Empty chat").slice(0, 200);
}

async function transact(mode, work) {
  try {
    const transaction = (await (database ??= openDatabase())).transaction(["chats", "list"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("list"));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    throw new Error(`This browser's storage is full or turned off (${error.name}), so a reload may lose this chat.`);
  }
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("norn");
    request.onupgradeneeded = () => {
      for (const name of ["chats", "list"]) request.result.createObjectStore(name, { keyPath: "id" });
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
