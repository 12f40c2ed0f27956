"""The one reader of users' files and folders."""

import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from documents import SCAN, archive, epub, pdf, slides, word, workbook

from norn.scripts.chat.reading import read_documents
from norn.scripts.common import data, files, folders, formats
from norn.scripts.common.files import encoding_of, parse_document, read_document, read_text
from norn.scripts.common.folders import read_folder

FACT = "Zoë paid €5 for ferry_7."
SAMPLES = {
    "a.pdf": (pdf("One", "", f"Three\n{FACT}", "Four"), "a.pdf, page 3"),
    "A.PDF": (pdf(FACT), "A.PDF, page 1"),
    "piped": (pdf("One", FACT), "piped, page 2"),
    "a.docx": (word("First", "# Fares", FACT, "# Times", "Last"), "a.docx, section Fares"),
    "b.docx": (word(FACT), "b.docx"),
    "a.pptx": (slides("One", "", FACT, "Four"), "a.pptx, slide 3"),
    "b.pptx": (slides("One", "Two", notes=FACT), "b.pptx, slide 2"),
    "a.xlsx": (workbook(Times=[[1]], Empty=[], Fares=[["note"], [FACT]], Last=[[2]]), "a.xlsx, sheet Fares"),
    "b.xlsx": (workbook(Only=[[FACT]]), "b.xlsx, sheet Only"),
    "a.epub": (epub("<h1>One</h1>", f"<h1>Two</h1><pre># code</pre><p>{FACT}</p>"), "a.epub, section Two"),
    "a.html": (b"<style>p{}</style><script>x<y</script><p>Z<b>o&euml;</b> paid \x805 for ferry_7.", "a.html"),
    "a.py": (f"\n\nif a < b:\n    # {FACT}\n".encode(), "a.py:4"),
}
PACKED = [name for name in SAMPLES if name.startswith("a.") and name not in ("a.html", "a.py")]
LOCKED_ODT = {
    "mimetype": "application/vnd.oasis.opendocument.text",
    "content.xml": "scrambled",
    "META-INF/manifest.xml": '<manifest xmlns="urn:oasis:names:tc:opendocument:xmlns:manifest:1.0">'
    '<file-entry full-path="content.xml"><encryption-data/></file-entry></manifest>',
}


def make(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_gives_its_text_and_the_place_of_it(name):
    content, where = SAMPLES[name]
    document = parse_document(name, content)
    start = document.text.index(FACT)
    assert document.where(start) == document.where(start + len(FACT) - 1) == where
    assert not any(markup in document.text for markup in ("<a", "<p", "p{}", "x<y", formats.SLIDE_BREAK))


def test_a_web_page_is_read_to_its_end_or_refused():
    for start in ("<font>a<br>" * 400, f'<img src="data:{"A" * 11 * 10**6}">', '<?xml version="1.0"?><!-- a -->'):
        assert parse_document("a.html", f"{start}<p>{FACT}".encode()).text.endswith(FACT)
    assert parse_document("a.html", b" <!-- nothing --> ").text == ""
    with pytest.raises(ValueError, match=r"a\.html is damaged"):
        parse_document("a.html", b"<div>a" * 3000)


def test_cells_are_read_as_they_stand():
    text = parse_document("a.xlsx", workbook(Sheet=[["007", 1234567.89, None, "NA"]])).text
    assert "| 007 | 1234567.89 |  | NA |" in text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["café", "It costs £40.", f"{FACT}\n“Größe” – ½ œuvre", "plain\n" * 9000 + "Zoë’s"], ids=len
)
def test_text_reads_the_same_however_windows_saved_it(text, encoding, newline):
    assert parse_document("a.txt", text.replace("\n", newline).encode(encoding)).text == text


def test_a_stray_nul_does_not_make_a_log_binary():
    assert parse_document("a.log", f"{FACT}\0\n{FACT}\n{FACT}".encode()).text == f"{FACT}\n{FACT}\n{FACT}"


def test_the_start_of_a_file_may_end_inside_a_character():
    assert encoding_of("a.csv", "Zoë €".encode()[:-1], whole=False) == "utf-8"


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("scan.pdf", pdf(SCAN, SCAN), "is scanned"),
        ("locked.pdf", pdf(FACT, encrypted=True), "is encrypted"),
        ("locked.odt", archive(LOCKED_ODT), "is encrypted"),
        ("page.pdf", b"<html>Not found</html>", "is damaged"),
        *[(name, SAMPLES[name][0][:200], "is damaged") for name in PACKED],
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text"),
        ("russian.txt", "Паром уходит в полдень.".encode("cp1251"), "is not text in UTF-8"),
        ("cut.txt", FACT.encode("utf-16")[:-1], "is not text in UTF-8"),
        ("mixed.txt", ("plain\n" * 900 + "Zoë’s café\n").encode() + b"\xe9\n", "is UTF-8 with a damaged byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(name, content, fault):
    with pytest.raises(ValueError, match=f"^{name} {fault}"):
        parse_document(name, content)


def test_scanned_pages_among_others_are_counted(tmp_path, capsys):
    make(tmp_path, {"a.pdf": pdf("Cover", SCAN, "", SCAN)})
    assert [document.text for document in read_documents([tmp_path / "a.pdf"])] == ["Cover"]
    assert "on 2 of its 4 pages" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.docx", "a.xlsx", "a.pptx", "a.epub"])
def test_an_archive_that_unpacks_past_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(formats, "LARGEST_UNPACKED", 2 * 10**6)
    with pytest.raises(ValueError, match=f"{name} unpacks to over the limit of 2 MB"):
        parse_document(name, archive({f"part{number}": bytes(10**6) for number in range(3)}))


def test_the_limit_on_text_holds_for_what_is_unpacked_and_for_a_whole_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_DOCUMENT", 100)
    monkeypatch.setattr(folders, "LARGEST_DOCUMENT", 100)
    assert parse_document("a.docx", word("x" * 90)).text == "x" * 90
    with pytest.raises(ValueError, match=r"a\.docx holds more text than the limit"):
        parse_document("a.docx", word("x" * 101))
    make(tmp_path, {"a": "x" * 60, "b": "y" * 60})
    with pytest.raises(ValueError, match="holds more text than the limit"):
        read_folder(tmp_path)


@pytest.mark.parametrize("name", PACKED)
def test_a_file_with_random_damage_is_read_or_refused_by_name(name):
    rng, refused = random.Random(0), 0
    for _ in range(40):
        content = bytearray(SAMPLES[name][0])
        for _ in range(rng.choice([1, 5, 50])):
            content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            parse_document(name, bytes(content))
        except ValueError as error:
            assert str(error).startswith(f"{name} ")
            refused += 1
    assert refused


def test_threads_may_read_at_once():
    texts = [f"Document {number}" for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        read = threads.map(lambda text: parse_document("a.pdf", pdf(*[text] * 5)).text, texts)
    assert list(read) == ["\n\n".join([text] * 5) for text in texts]


def test_no_address_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        body = f'<p>Text</p><img src="{url}"/><link rel="stylesheet" href="{url}"/><iframe src="{url}"></iframe>'
        assert "Text" in parse_document("a.html", f'<!DOCTYPE html SYSTEM "{url}">{body}'.encode()).text
        assert "Text" in parse_document("a.epub", epub(body)).text
        with pytest.raises(FileNotFoundError, match="opens no addresses"):
            read_document(Path(url))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_without_the_extra_text_is_read_and_a_pdf_names_what_to_install(tmp_path, monkeypatch):
    for library in ("anydoc", "inscriptis", "pptx", "pypdfium2"):
        monkeypatch.setitem(sys.modules, library, None)
    make(tmp_path, {"a.txt": FACT.encode("cp1252"), "b.pdf": pdf(FACT)})
    folder = read_folder(tmp_path)
    assert [document.text for document in folder.documents] == [FACT]
    assert "b.pdf needs the documents extra" in folder.refusals[0] and "'.[documents]'" in folder.refusals[0]


def test_a_folder_is_read_in_order_and_what_is_skipped_is_counted(tmp_path, capsys):
    make(tmp_path, {"outside.txt": "Secret"})
    root = tmp_path / "project"
    skipped = {".env": "x", ".git/a": "x", "~$a.docx": "x", "x.log": "x", "a.bin": b"\x7fELF\2\0\0", "c/e.py": "\n"}
    make(root, {".gitignore": "*.log\n", "b.pdf": pdf(FACT), "a.md": "A", "c/a.md": "C", "scan.pdf": pdf(SCAN)})
    make(root, skipped)
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "loop").symlink_to(root)
    os.mkfifo(root / "pipe")
    read = [(document.title, document.text) for document in read_documents([root])]
    assert read == [("a.md", "A"), ("b.pdf", FACT), ("c/a.md", "C")]
    notes = capsys.readouterr().err
    assert "3 files to read; skipped 1 binary, 1 empty, 4 hidden, 1 ignored, 2 linked, 2 unreadable." in notes
    assert "scan.pdf is scanned" in notes


@pytest.mark.parametrize("seed", range(10))
def test_what_is_ignored_is_what_git_ignores(tmp_path, seed):
    rng = random.Random(seed)
    places, names = ["", "a/", "a/b/", "b/", "a/b/a/"], ["x.log", "y.log", "z.txt"]
    patterns = ["*.log", "!y.log", "b/", "/z.txt", "b/*.txt", "!b/", "**/a/x.*", "# z.txt", "b/**", "!*.txt", "[x"]
    patterns += ["b\\", "!", "[z-a]"]  # git passes over what it cannot read
    make(tmp_path, {place + name: "text" for place in places for name in names})
    make(tmp_path, {f"{place}.gitignore": "\r\n".join(rng.sample(patterns, 3)) for place in places[:3]})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for root in (tmp_path, tmp_path / "a"):
        listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        kept = {name for name in subprocess.check_output(listing, cwd=root, text=True).split() if ".git" not in name}
        assert {document.title for document in read_folder(root).documents} == kept


def test_a_name_that_is_not_utf8_gives_a_heading_that_is(tmp_path):
    make(tmp_path, {os.fsdecode(b"caf\xe9.txt"): "A"})
    assert read_folder(tmp_path).documents[0].heading.encode() == b"File: caf?.txt\n\n"


def test_a_folder_that_was_named_is_read_even_if_its_repository_ignores_it(tmp_path):
    make(tmp_path, {".git/HEAD": "x", ".gitignore": "notes/", "notes/old/a.txt": "A"})
    assert [document.text for document in read_folder(tmp_path / "notes" / "old").documents] == ["A"]


def test_an_empty_file_or_folder_is_an_error_only_if_there_is_nothing_else(tmp_path, capsys):
    make(tmp_path, {"a.py": "", "b.py": "pass", "c/.hidden": "x"})
    assert [document.text for document in read_documents([tmp_path / "a.py", tmp_path / "b.py"])] == ["pass"]
    assert "a.py is empty" in capsys.readouterr().err
    with pytest.raises(ValueError, match="c has no document in it"):
        read_documents([tmp_path / "c"])


def test_training_data_and_benchmarks_use_the_same_reader(tmp_path):
    make(tmp_path, {"a.docx": word("One"), "b.pdf": pdf("Two"), "c.txt": "Três".encode("utf-16"), "~$a.docx": "x"})
    make(tmp_path, {"d.csv": "id;text\r\n1;Zoë\r\n".encode("cp1252"), "e.tsv": "text\r\n世界".encode("utf-16")})
    assert list(data.read_documents([str(tmp_path)])) == ["One", "Two", "Três", "Zoë", "世界"]
    assert read_text(tmp_path / "b.pdf") == "Two"
