"""The page that `norn inspect` writes."""

from html.parser import HTMLParser

import pytest
import tiny
import torch
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.common.prompts import encode_text
from norn.scripts.inspection.page import read, render
from norn.trace_norn import trace_memory

TEXT = 'Zoë, 世界 & "co"\n\n  </span></div><script>alert(1)</script><img src=x> {{ 7 * 7 }} <|im_end|> end'
VERACE = {"memory_type": "rotation", "second_memory_type": "unitary", "sliding_window": 0}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.notes, self.text, self._in_token = set(), [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._in_token = tag == "span" and "title" in dict(attributes)
        if self._in_token:
            self.notes.append(dict(attributes)["title"])

    def handle_endtag(self, tag):
        self._in_token = False

    def handle_data(self, data):
        self.text += data if self._in_token else ""


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def test_the_page_shows_the_text_as_text_and_needs_nothing_else(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "<b>.txt").write_text(TEXT, encoding="utf-8")
    assert inspect(tiny_folder, file).stdout == "<b>.html\n"
    page = Page((tmp_path / "<b>.html").read_text(encoding="utf-8"))
    assert page.text == TEXT
    assert not page.tags & {"script", "img", "link", "b"}
    with pytest.raises(FileExistsError, match="--overwrite"):
        inspect(tiny_folder, file)
    with pytest.raises(ValueError, match="itself"):
        inspect(tiny_folder, file, "--out", file, "--overwrite")


def test_the_figures_are_the_model_s_own():
    model, tokenizer, text = tiny.model(), tiny.tokenizer(), "The quick brown fox. " * 60
    trace = trace_memory(model, torch.tensor([encode_text(tokenizer, text)]))
    reading = read(model, tokenizer, text)
    held = torch.cat([trace.cache.kept_positions(layer)[0] for layer in range(2)])
    notes = Page(render(reading, "fox", "tiny", 0.5)).notes
    for position in (0, 5, int(held.max()), 1100):
        kept, surprise, strength = (
            (held == position).sum() / 4,
            trace.surprise[0, position],
            trace.strength[0, position],
        )
        assert (
            notes[position] == f"{position}: kept by {kept:.0%} of heads, surprise {surprise:.2f}, write {strength:.2f}"
        )
    assert ["in the window" in note for note in notes[-9:]] == [False] + [True] * 8


def test_an_untrained_memory_is_pointed_out():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    assert "not been trained" not in render(read(model, tokenizer, TEXT), "", "", 0.5)
    model.model.layers[1].memory.out_proj.weight.data.zero_()
    assert "not been trained" in render(read(model, tokenizer, TEXT), "", "", 0.5)


@pytest.mark.parametrize(
    "config", [{"memory_layers": []}, {"num_slots": 0, "num_sinks": 0}, VERACE, {"slot_shares": [1, 4]}, {}]
)
@pytest.mark.parametrize("text", ["a", TEXT], ids=["one token", "past the window"])
def test_a_model_may_lack_a_part_and_a_text_may_be_short(config, text):
    assert Page(render(read(tiny.model(**config), tiny.tokenizer(), text), "", "", 0.5)).text == text
