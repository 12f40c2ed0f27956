"""The chat page, in Chromium, against a real server."""

import random
import threading
from contextlib import contextmanager

import documents
import pytest
import tiny
import tiny_vision
from browser import chromium, drop
from playwright.sync_api import expect
from serving import endless, running, script

from norn.scripts.serve import Access

FACT, QUESTION = "The ferry to Orlop leaves at 7315.", "When does the ferry to Orlop leave?"
FILLER = "".join(f"Crow {number} slept.\n" for number in range(40))
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
PHONE = {"width": 360, "height": 640}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def server():
    with running(model=tiny.recalling(sliding_window=64), max_prompt_tokens=20_000) as started:
        yield started


@pytest.fixture(autouse=True)
def replies(monkeypatch):
    """Every reply is "Soon.", until a test scripts others."""
    script(monkeypatch, *["Soon."] * 50)


@contextmanager
def visiting(browser, server):
    """No script may fail, break the page's policy, or call another server."""
    faults = []
    with browser.new_context() as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        context.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or faults.append(sent.url))
        page = context.new_page()
        page.goto(server.url)
        yield page
    assert faults == []


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as opened:
        expect(opened.locator("#model")).to_have_text("tiny")
        yield opened
    server.wait_until_idle()


def add(page, files):
    page.locator("#picker").set_input_files(
        [
            {"name": name, "mimeType": "image/png" if name.endswith(".png") else "", "buffer": data}
            for name, data in files.items()
        ]
    )


def send(page, question):
    page.get_by_label("Question", exact=True).fill(question)
    page.keyboard.press("Enter")


def ask(page, question):
    done = page.locator("article:not([aria-busy])")
    before = done.count()
    send(page, question)
    expect(done).to_have_count(before + 1)
    return done.last


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_dropped_file_is_read_once_and_its_source_is_marked_also_after_a_reload(page, server, tmp_path, monkeypatch):
    (book := tmp_path / "book.txt").write_text(f"\n\n🦉🦉 é\n{FILLER * 9}{FACT}\n{FILLER * 2}", encoding="utf-8")
    engine, held, finished = server.service.engine, threading.Event(), []
    finish = engine._finish
    monkeypatch.setattr(engine, "_finish", lambda job: (held.wait(60), finished.append(job), finish(job)))
    drop(page, book)
    expect(page.locator("#activity")).to_contain_text("Reading: ")
    assert 0 < page.locator("#progress").evaluate("bar => bar.value") < 1
    held.set()
    expect(page.locator("#activity")).to_be_hidden()
    expect(ask(page, QUESTION).locator(".answer")).to_have_text("Soon.")
    _, asked = finished
    assert len(asked.key) - asked.cached < 2 * engine.piece

    page.reload()
    total = len(asked.key) + len(asked.reply.tokens)
    expect(page.locator("#archive")).to_have_text(f"Archive: {total:,} of 8,192 tokens")
    page.get_by_role("button", name="book.txt, line 364").click()
    expect(page.locator("mark")).to_have_text(FACT)
    expect(page.locator("mark")).to_be_in_viewport()
    assert page.locator("#document").text_content() == book.read_text(encoding="utf-8").strip()

    add(page, {"more.txt": (FILLER * 3).encode()})
    expect(page.locator("#archive")).to_contain_text("Archive full: the first ")


def test_a_source_names_its_page_among_several_files(page):
    add(page, {"notes.txt": FILLER.encode(), "report.pdf": documents.pdf(FILLER, f"{FACT}\nCrow slept.", FILLER)})
    ask(page, QUESTION).get_by_role("button", name="report.pdf, page 2").click()
    expect(page.locator("mark")).to_contain_text(FACT)
    expect(page.locator("#document h3")).to_have_text(["page 1", "page 2", "page 3"])


def test_any_quotation_is_found_in_its_file(page):
    draw, cases = random.Random(0), []
    for _ in range(200):
        texts = ["".join(draw.choices("ab 🦉é\n中", k=draw.randint(5, 40))) for _ in range(3)]
        which = draw.randrange(3)
        start, end = sorted(draw.sample(range(len(texts[which]) + 1), 2))
        before = "".join(f"File: {n}\n\n{text}\n\n" for n, text in enumerate(texts[:which])) + f"File: {which}\n\n"
        source = {"message": 0, "offset": len(before) + start, "text": texts[which][start:end]}
        line = texts[which].count("\n", 0, start) + 1
        cases.append(([texts, source], [str(which), texts[which][:start], source["text"], f"line {line}"]))
    program = """async (cases) => {
        const { locate } = await import("/static/prompt.js");
        return cases.map(([texts, source]) => {
            const files = texts.map((text, number) => ({ name: String(number), text, firstLine: 1 }));
            const { file, start, end, place } = locate(source, [{ files, question: "Why?" }]);
            return [file.name, file.text.slice(0, start), file.text.slice(start, end), place];
        });
    }"""
    assert page.evaluate(program, [case for case, _ in cases]) == [expected for _, expected in cases]


def test_text_is_never_markup(page, monkeypatch):
    script(monkeypatch, *[f"<think>{MARKUP}</think>{MARKUP}"] * 2)
    add(page, {"<b>x.txt": f"{FILLER}The ferry {MARKUP}\n{FILLER}".encode()})
    turn = ask(page, f"Which ferry {MARKUP}?")
    for part in (".question", ".thought", ".answer", ".sources"):
        expect(turn.locator(part)).to_contain_text(MARKUP)
    turn.locator(".sources button").first.click()
    expect(page.locator("#document")).to_contain_text(MARKUP)
    button(page, "Chats").click()
    expect(page.locator("#chats a")).to_contain_text(MARKUP)
    assert page.locator("b, img[onerror]").count() == 0 and page.title() == "Norn"


def test_a_reply_can_be_stopped_and_a_reload_gives_an_open_question_back(page, server, monkeypatch):
    script(monkeypatch, endless, endless)
    send(page, "Go on.")
    expect(page.locator(".answer")).to_contain_text("aaa")
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    server.wait_until_idle()
    assert len(page.locator(".answer").text_content()) < 2000
    send(page, "And more?")
    expect(page.locator(".answer").nth(1)).to_contain_text("aaa")
    page.reload()
    expect(page.locator("#question")).to_have_value("And more?")
    expect(page.locator(".question")).to_have_text(["Go on."])


def test_errors_are_in_words_and_lose_nothing(page, server):
    problems = page.locator("#problems li")
    files = {"broken.pdf": b"%PDF-1.4 no", "empty.txt": b"", "cat.png": b"x", "long.txt": (FILLER * 40).encode()}
    add(page, files)
    expect(problems).to_contain_text(["broken.pdf", "empty.txt has no text", "reads only text", "limit of 20,000"])
    send(page, "Why?")
    expect(problems).to_contain_text(["The prompt is over the limit of 20,000 tokens. Remove a file"])
    expect(page.locator("#question")).to_have_value("Why?")
    button(page, "Remove long.txt").click()

    with server.service.model.register_forward_hook(lambda *_: 1 / 0):
        button(page, "Send").click()
        expect(problems).to_contain_text(["The model failed"])
    page.context.set_offline(True)
    button(page, "Send").click()
    expect(problems).to_contain_text(["cannot be reached"])
    page.context.set_offline(False)
    button(page, "Send").click()
    expect(page.locator("article:not([aria-busy]) :is(.question, .answer)")).to_have_text(["Why?", "Soon."])
    expect(problems).to_have_count(0)


def test_a_folder_is_added_without_its_hidden_files(page, tmp_path):
    for name in ("notes/10.md", "notes/2.md", "notes/.env", "notes/old/a.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"This is {name}.")
    drop(page, tmp_path / "notes")
    expect(page.locator("#pending .name")).to_have_text(["notes/2.md", "notes/10.md", "notes/old/a.py"])


def test_chats_are_listed_shared_between_tabs_and_deleted(page, server):
    ask(page, "First?")
    other = page.context.new_page()
    other.goto(server.url)
    expect(other.locator(".question")).to_have_text(["First?"])
    ask(other, "Second?")
    expect(page.locator(".question")).to_have_text(["First?", "Second?"])
    button(page, "New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    ask(page, "Third?")
    button(page, "Chats").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Third?").click()
    expect(page.locator("#chats a")).to_have_text(["First?"])
    page.get_by_role("link", name="First?").click()
    expect(page.locator(".question")).to_have_text(["First?", "Second?"])


def test_it_works_by_keyboard_at_a_phones_width(page):
    def tab_to(target, key):
        for _ in range(12):
            page.keyboard.press(key)
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"{target} cannot be reached")

    def overflows():
        sizes = "(all) => all.some((element) => element.scrollWidth > element.clientWidth)"
        return page.locator("html, #scroller, #composer, #document").evaluate_all(sizes)

    page.set_viewport_size(PHONE)
    expect(page.locator("#question")).to_be_focused()
    with page.expect_file_chooser() as chooser:
        tab_to(button(page, "Add files"), "Tab")
        page.keyboard.press("Enter")
    text = f"{FILLER}{FACT}\n{FILLER}{'x' * 200}"
    chooser.value.set_files({"name": f"{'long' * 30}.txt", "mimeType": "text/plain", "buffer": text.encode()})
    page.keyboard.type(f"{QUESTION}\n")
    source = page.locator(".sources button").first
    expect(source).to_be_in_viewport()
    assert not overflows()
    tab_to(source, "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_be_in_viewport()
    assert not overflows()
    page.keyboard.press("Escape")
    expect(source).to_be_focused()


def test_the_key_is_asked_for_and_a_picture_reaches_the_model(browser):
    seen, model = [], tiny_vision.model()
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given.get("pixel_values")), with_kwargs=True)
    with running(Access(("clé",)), model, tiny_vision.processor()) as keyed, visiting(browser, keyed) as page:
        for key in ("wrong", "clé"):
            expect(page.locator("#key-refused")).to_be_visible(visible=key == "clé")
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        add(page, {"photo.png": tiny_vision.file_bytes(tiny_vision.picture(0, (3000, 2000))), "bad.png": b"no"})
        expect(page.locator("#problems")).to_contain_text("bad.png is damaged")
        ask(page, "What is it?")
        assert any(pixels is not None for pixels in seen)
        page.reload()
        expect(page.locator("#model")).to_have_text("tiny")
        expect(page.locator("article img")).to_have_js_property("naturalWidth", 2048)
