"""Packs documents and conversations into training sequences of one length."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..common.data import Record
from ..common.prompts import encode_chat, encode_text, shared_length

IGNORED = -100
ROLES = ("system", "user", "assistant", "tool")


class TokenDocument(NamedTuple):
    ids: Tensor  # int32 [T]
    learned: Tensor  # bool [T]: whether the model is trained to predict the token

    def cut(self, length: int) -> Iterator[TokenDocument]:
        return map(TokenDocument, self.ids.split(length), self.learned.split(length), strict=True)


def text_document(tokenizer: PreTrainedTokenizerBase, text: str) -> TokenDocument:
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids = torch.tensor(tokenizer("").input_ids + encode_text(tokenizer, text) + ending, dtype=torch.int32)
    return TokenDocument(ids, torch.ones_like(ids, dtype=torch.bool))


def chat_documents(tokenizer: PreTrainedTokenizerBase, record: Record) -> list[TokenDocument]:
    """One document a conversation, and one more for each reply that the template rewrites once it is history."""
    messages, tools = _checked_messages(record), record.fields.get("tools") or None
    documents: list[tuple[list[int], Tensor]] = []
    for turn in reversed([turn for turn, message in enumerate(messages) if message["role"] == "assistant"]):
        try:
            prompt = encode_chat(tokenizer, messages[:turn], tools)
            answered = encode_chat(tokenizer, messages[: turn + 1], tools, add_generation_prompt=False)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{record.where}: {error}") from None
        if not documents or documents[-1][0][: len(answered)] != answered:
            documents.append((answered, torch.zeros(len(answered), dtype=torch.bool)))
        start = shared_length(prompt, answered)
        documents[-1][1][start : len(answered)] = True
    return [TokenDocument(torch.tensor(ids, dtype=torch.int32), learned) for ids, learned in documents]


def _checked_messages(record: Record) -> list[dict[str, Any]]:
    messages = record.fields.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'{record.where} needs "messages": a list of objects with "role" and "content"')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in ROLES:
            raise ValueError(f"{record.where}: message {number} has role {message.get('role')!r}, not one of {ROLES}")
        if not (isinstance(message.get("content"), str | list) and message["content"]) and not message.get(
            "tool_calls"
        ):
            raise ValueError(f'{record.where}: message {number} has no text in "content"')
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError(f"{record.where} needs an assistant's reply to learn from, and a message before it")
    return messages


def up_to(documents: Iterable[TokenDocument], tokens: int | None) -> list[TokenDocument]:
    """Reads no further than training will."""
    kept, total = [], 0
    for document in documents:
        kept.append(document)
        total += len(document.ids)
        if tokens is not None and total >= tokens:
            break
    return kept


class PackedSequences(torch.utils.data.Dataset):
    """Documents share a sequence without seeing each other. Only one longer than a sequence is cut."""

    def __init__(self, documents: Iterable[TokenDocument], length: int) -> None:
        self.length = length
        self.rows: list[list[TokenDocument]] = []
        open_rows: dict[int, int] = {}  # the room left in the latest rows
        for piece in (piece for document in documents for piece in document.cut(length) if piece.learned[1:].any()):
            row = next((row for row, room in open_rows.items() if room >= len(piece.ids)), len(self.rows))
            if row == len(self.rows):
                self.rows.append([])
                open_rows[row] = length
                open_rows.pop(row - 64, None)
            self.rows[row].append(piece)
            open_rows[row] -= len(piece.ids)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        ids, learned = (torch.cat(column) for column in zip(*self.rows[row], strict=True))
        positions = torch.cat([torch.arange(len(piece.ids)) for piece in self.rows[row]])
        labels = ids.long().masked_fill(~learned | (positions == 0), IGNORED)
        padding = (0, self.length - len(ids))
        labels = F.pad(labels, padding, value=IGNORED)
        return {
            "input_ids": F.pad(ids.long(), padding),
            "position_ids": F.pad(positions, padding),
            "attention_mask": F.pad(torch.ones_like(positions), padding),
            "labels": labels,
            "shift_labels": F.pad(
                labels[1:], (0, 1), value=IGNORED
            ),  # a segment's last token predicts the next's first
        }

    def digest(self) -> str:
        digest = hashlib.sha256(str(self.length).encode())
        for piece in (piece for row in self.rows for piece in row):
            digest.update(piece.ids.numpy().tobytes() + piece.learned.numpy().tobytes())
        return digest.hexdigest()
