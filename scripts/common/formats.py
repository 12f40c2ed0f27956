"""Takes the text out of PDF, Office, EPUB and HTML files. The libraries are given bytes, and open no address."""

import io
import re
import threading
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

LARGEST_UNPACKED = 256 * 10**6  # bytes, for a file with its pictures and for all that it unpacks to
WEB_PAGES = (".html", ".htm", ".xhtml")
PROSE = (".docx", ".docm", ".doc", ".odt", ".rtf", ".epub", ".ppt", ".odp")
SLIDES = (".pptx", ".pptm")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FORMATS = (".pdf", *WEB_PAGES, *PROSE, *SLIDES, *WORKBOOKS)

HEADING = re.compile(r"(?ms)^```.*?^```|^#{1,6} ([^\n]+)")  # a comment in a block of code is none
ANCHOR = re.compile(r'<a id="[^"]*"></a>\n*')
LONGEST_LABEL = 60  # characters
SLIDE_BREAK = "NornSlideBreak7f3a91"
ENCRYPTED = "is encrypted; save a copy without its password"
PDFIUM = threading.Lock()  # it is not thread-safe


class Section(NamedTuple):
    label: str | None  # "page 3"
    text: str
    scanned: bool = False


class UnreadableError(ValueError):
    """Its text continues a sentence that begins with the file's name."""


def web_page(html: str) -> list[Section]:
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig
    from lxml.etree import HTMLParser, fromstring

    # Without huge_tree, it stops at a large embedded picture, or after 256 tags that were never closed.
    parser = HTMLParser(encoding="utf-8", huge_tree=True, remove_pis=True)
    tree = fromstring(html.encode(), parser)
    if parser.error_log.filter_from_fatals():
        raise UnreadableError("is damaged: its HTML cannot be read to the end")
    spacing = ParserConfig(css=CSS_PROFILES["strict"])  # as a browser spaces words
    text = "" if tree is None else Inscriptis(tree, spacing).get_text()
    text = re.sub(r"(?<=\S) {3,}", "  ", text)  # tables are padded to line up
    return [Section(None, re.sub(r"\n\s*\n", "\n\n", text))]


def pdf_pages(data: bytes) -> list[Section]:
    import pypdfium2
    from pypdfium2.raw import FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY, FPDF_PAGEOBJ_IMAGE

    sections = []
    with PDFIUM:
        try:
            with pypdfium2.PdfDocument(data) as pdf:
                for number, page in enumerate(pdf, 1):
                    # U+FFFE stands where a word was broken at the end of a line.
                    text = page.get_textpage().get_text_range().replace("\r\n", "\n").replace("\ufffe", "")
                    scanned = not text.strip() and bool(list(page.get_objects([FPDF_PAGEOBJ_IMAGE])))
                    sections.append(Section(f"page {number}", text, scanned))
                    page.close()
        except pypdfium2.PdfiumError as error:
            locked = error.err_code in (FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY)
            raise UnreadableError(ENCRYPTED if locked else "is damaged, or is not a PDF file") from None
    return sections


def office_sections(data: bytes, suffix: str) -> list[Section]:
    """Markdown, divided into slides, sheets or what stands under each heading."""
    import anydoc

    if zipped := data.startswith(b"PK"):
        _check_unpacked_size(data)
    format = anydoc.format_from_bytes(data) or anydoc.format_from_extension(suffix)
    by_slide = zipped and suffix in SLIDES
    try:
        text = anydoc.to_markdown_bytes(_with_slide_breaks(data) if by_slide else data, format, ocr="reject")
    except anydoc.EncryptedError:
        raise UnreadableError(ENCRYPTED) from None
    except anydoc.ResourceLimitError as error:
        raise UnreadableError(f"is too large to read ({error}); split it") from None
    text = ANCHOR.sub("", text)
    if by_slide:
        slides = re.split(rf"(?m)^.*{SLIDE_BREAK}.*$", text)[1:]
        return [Section(f"slide {number}", slide) for number, slide in enumerate(slides, 1)]
    if suffix in WORKBOOKS:
        return list(_under_headings(text, "sheet", _first_sheet(data) if suffix in (".xlsx", ".xlsm") else None))
    return list(_under_headings(text, "section", None))


def _check_unpacked_size(data: bytes) -> None:
    """anydoc has limits of its own, which stop an archive that understates its size."""
    if sum(entry.file_size for entry in ZipFile(io.BytesIO(data)).infolist()) > LARGEST_UNPACKED:
        raise UnreadableError(f"unpacks to over the limit of {LARGEST_UNPACKED // 10**6} MB")


def _with_slide_breaks(data: bytes) -> bytes:
    """anydoc runs the slides together, so each is given a first text box to split at."""
    from pptx import Presentation

    deck, marked = Presentation(io.BytesIO(data)), io.BytesIO()
    for slide in deck.slides:
        box = slide.shapes.add_textbox(0, 0, 0, 0)
        box.text = SLIDE_BREAK
        box.element.getparent().insert(2, box.element)  # after the two elements that describe the slide's tree
    deck.save(marked)
    return marked.getvalue()


def _first_sheet(data: bytes) -> str | None:
    """anydoc heads each sheet with its name only if there are several."""
    sheets = ElementTree.fromstring(ZipFile(io.BytesIO(data)).read("xl/workbook.xml")).iterfind(".//{*}sheet")
    return next((f"sheet {sheet.get('name')}" for sheet in sheets if sheet.get("state", "visible") == "visible"), None)


def _under_headings(markdown: str, kind: str, label: str | None) -> Iterator[Section]:
    start = 0
    for heading in HEADING.finditer(markdown):
        if heading[1]:
            yield Section(label, markdown[start : heading.start()])
            title = re.sub(r"\\(.)|\*", r"\1", heading[1]).strip()
            start, label = heading.start(), f"{kind} {title[:LONGEST_LABEL]}"
    yield Section(label, markdown[start:])
