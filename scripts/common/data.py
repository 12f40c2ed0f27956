"""Reads users' data: documents, JSON lines, tables, folders of those, and `datasets` names."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from .files import HIDDEN, LARGEST_DOCUMENT, encoding_of, read_text
from .formats import FORMATS

TEXT_SUFFIXES = (".txt", ".md", ".rst", ".raw")
LINE_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".json", ".csv", ".tsv", ".parquet")
SUFFIXES = TEXT_SUFFIXES + LINE_SUFFIXES + TABLE_SUFFIXES
KNOWN_COLUMNS = {"text", "messages", "question", "answer", "answers", "image", "caption", "context", "facts", "label"}
TITLE_ROWS = 10  # at most, above a table's header
NO_SEPARATOR = "\0"
DATASET_NAME = re.compile(r"(?P<path>\w[\w.-]*(/[\w.-]+)?)(:(?P<config>[\w.-]*)(:(?P<split>\w+))?)?")


class Record(NamedTuple):
    where: str  # for messages: "chat.jsonl, line 3"
    fields: dict[str, Any]

    def text(self, name: str = "text") -> str:
        if name not in self.fields:
            raise ValueError(f'{self.where} has no field "{name}"; its fields are {list(self.fields)}')
        value = self.fields[name]
        if not isinstance(value, str):
            raise ValueError(f'{self.where}: "{name}" must be a string, not {type(value).__name__}')
        if not value.strip():
            raise ValueError(f'{self.where}: "{name}" is empty')
        return value


def read_records(source: str, split: str = "train", suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[Record]:
    """The records of a file, a folder or NAME[:CONFIG[:SPLIT]], one at a time. A document is one record, `text`.

    Of a folder, it reads the files with these `suffixes`.
    """
    empty = True
    for record in _records(source, split, suffixes):
        empty = False
        yield record
    if empty:
        raise ValueError(f"{source} holds no data")


def read_documents(sources: Iterable[str], split: str = "train") -> Iterator[str]:
    for source in sources:
        for record in read_records(source, split, SUFFIXES + FORMATS):
            yield record.text()


def _records(source: str, split: str, suffixes: tuple[str, ...]) -> Iterator[Record]:
    path = Path(source)
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            hidden = any(part.startswith(HIDDEN) for part in file.relative_to(path).parts)
            if file.suffix.lower() in suffixes and file.is_file() and not hidden:
                yield from _file_records(file)
    elif path.exists():
        yield from _file_records(path)
    else:
        name = DATASET_NAME.fullmatch(source)
        if not name or path.suffix.lower() in SUFFIXES + FORMATS or (len(path.parts) > 1 and path.parent.is_dir()):
            raise FileNotFoundError(f"there is no file or folder {source}")
        rows = _rows(source, name["path"], name=name["config"] or None, split=name["split"] or split)
        # Published sets such as WikiText keep blank lines as rows, and their users cannot edit them.
        yield from (row for row in rows if str(row.fields.get("text", "none")).strip())


def _file_records(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if path.is_file() and not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    if suffix in LINE_SUFFIXES:
        yield from _json_lines(path)
    elif suffix in (".csv", ".tsv"):
        yield from _csv_rows(path)
    elif suffix in TABLE_SUFFIXES:
        yield from _rows(str(path), suffix[1:], data_files=str(path), split="train")
    elif (text := read_text(path)).strip():
        yield Record(str(path), {"text": text})
    else:
        raise ValueError(f"{path} is empty")


def _json_lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            try:
                fields = json.loads(line.decode("utf-8-sig"))
            except UnicodeDecodeError:
                raise ValueError(f"{where} is not UTF-8 text; save the file as UTF-8") from None
            except json.JSONDecodeError as error:
                raise ValueError(f"{where} is not JSON: {error.msg}") from None
            if not isinstance(fields, dict):
                raise ValueError(f"{where} must be a JSON object, not {type(fields).__name__}")
            yield Record(where, fields)


def _csv_rows(path: Path) -> Iterator[Record]:
    """As spreadsheets save them. Every cell stays text, so "007" and "NA" are read as they stand."""
    csv.field_size_limit(2**31 - 1)
    with path.open("rb") as file:
        head = file.read(LARGEST_DOCUMENT)
    encoding = encoding_of(str(path), head, whole=len(head) < LARGEST_DOCUMENT)
    try:
        with path.open(encoding=encoding) as lines:
            top = list(islice(lines, TITLE_ROWS + 1))
            place, separator, names = _find_header(top, ",;\t|" if path.suffix.lower() == ".csv" else "\t")
            rows = csv.reader(chain(top[place + 1 :], lines), delimiter=separator, skipinitialspace=True, strict=True)
            for number, cells in enumerate(rows, 1):
                if any(cells[len(names) :]):
                    raise ValueError(
                        f"{path}, row {number} has more cells than the header; quote text with {separator!r}"
                    )
                if any(map(str.strip, cells)):
                    yield Record(f"{path}, row {number}", dict(zip(names, cells, strict=False)))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in {encoding}: {error}") from None


def _find_header(top: list[str], separators: str) -> tuple[int, str, list[str]]:
    """Its place, its separator and its names: the first line that names a column that Norn reads, or else the first."""
    headers = []
    for place, line in enumerate(top):
        if stated := re.fullmatch(r'"?sep=(.)"?[,;\s]*', line, re.IGNORECASE):  # Excel's
            separators = stated[1]
        elif line.strip():
            separator = max(NO_SEPARATOR + separators, key=line.count)  # in a lone column, a comma is text
            names = [
                name.strip().lower() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            while names and not names[-1]:
                names.pop()
            headers.append((place, separator, names))
    known = [header for header in headers if KNOWN_COLUMNS & set(header[2])]
    return next(iter(known or headers), (len(top), NO_SEPARATOR, []))


def _rows(source: str, path: str, **arguments: Any) -> Iterator[Record]:
    from datasets import load_dataset

    try:
        for number, row in enumerate(load_dataset(path, streaming=True, **arguments), 1):
            yield Record(f"{source}, row {number}", row)
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{source} cannot be read as a data set: {error}") from None
