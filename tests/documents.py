"""Small PDF, Office and EPUB files, as bytes."""

import io
import zipfile
from html import escape

import pptx
import xlsxwriter

SCAN = object()  # a page that is one picture
OFFICE = "http://schemas.openxmlformats.org"


def pdf(*pages, encrypted=False):
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for page in pages:
        if page is SCAN:
            drawn = "500 0 0 700 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI"
        else:
            lines = "".join(f"<{line.encode('cp1252').hex()}> '" for line in page.splitlines())
            drawn = f"BT /F 8 Tf 10 TL 40 800 Td {lines} ET"
        resources = "/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R{resources}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'1' * 64}>/U<{'2' * 64}>>>/ID[<00><00>]" if encrypted else ""
    return f"{body}{table}trailer<</Size {len(objects) + 1}/Root 1 0 R{lock}>>\nstartxref\n{len(body)}\n%%EOF".encode()


def archive(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in entries.items():
            packed.writestr(name, content)
    return file.getvalue()


def word(*paragraphs):
    """A paragraph that starts with "# " is a heading."""
    body = "".join(
        f"<w:p>{'''<w:pPr><w:outlineLvl w:val='0'/></w:pPr>''' * text.startswith('# ')}"
        f"<w:r><w:t>{escape(text.removeprefix('# '))}</w:t></w:r></w:p>"
        for text in paragraphs
    )
    main = f'Id="r1" Type="{OFFICE}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"'
    links = f'<Relationships xmlns="{OFFICE}/package/2006/relationships"><Relationship {main}/></Relationships>'
    document = f'<w:document xmlns:w="{OFFICE}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    return archive({"_rels/.rels": links, "word/document.xml": document})


def workbook(**sheets):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return file.getvalue()


def slides(*titles, notes=None):
    deck = pptx.Presentation()
    for title in titles:
        slide = deck.slides.add_slide(deck.slide_layouts[5])
        slide.shapes.title.text = title
    if notes:
        slide.notes_slide.notes_text_frame.text = notes
    deck.save(file := io.BytesIO())
    return file.getvalue()


def epub(*chapters):
    """Each chapter is HTML."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{n}" href="{n}.xhtml" media-type="application/xhtml+xml"/>' for n in numbers)
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    package = f"<manifest>{items}</manifest><spine>{spine}</spine>"
    pages = (f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{chapter}</body></html>' for chapter in chapters)
    return archive(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": f'<package xmlns="http://www.idpf.org/2007/opf">{package}</package>',
            **{f"{number}.xhtml": page for number, page in enumerate(pages)},
        }
    )
