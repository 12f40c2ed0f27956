import json

import datasets
import isolation
import pytest

from norn.scripts.common.data import read_documents, read_records


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    isolation.go_offline(monkeypatch)


def test_a_folder_gives_its_text_files_lines_and_tables_in_order(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffone\r\ntwo".encode())
    (tmp_path / "b.jsonl").write_bytes('\ufeff{"text": "three\u2028"}\r\n\r\n{"text": "four"}'.encode())
    (tmp_path / "c").mkdir()
    (tmp_path / "c" / "d.json").write_text(json.dumps([{"text": "five"}, {"text": "six"}]))
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "._a.txt").write_bytes(b"\0")
    assert list(read_documents([str(tmp_path)])) == ["one\ntwo", "three\u2028", "four", "five", "six"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'["text"]', "must be a JSON object"),
        (b'{"body": "x"}', "has no field \"text\"; its fields are ['body']"),
        (b'{"text": 3}', "must be a string"),
        (b'{"text": " "}', "is empty"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, line, message):
    path = tmp_path / "data.jsonl"
    path.write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=r"data\.jsonl, line 3") as refusal:
        list(read_documents([str(path)]))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "saved",
    [
        'id,text\n1,"Élodie, twice.\nAgain."\n2,NA\n3,007\n',
        '\ufeffID;Text \r\n1;"Élodie, twice.\r\nAgain."\r\n;\r\n2;NA\r\n3;007;\r\n',
        '\nid\ttext\n1\t"Élodie, twice.\nAgain."\n2\tNA\n3\t007',
        'id, text\n1, "Élodie, twice.\nAgain."\n2, NA\n3, 007\n\n',
        'sep=|\r\nid|text\r\n1|"Élodie, twice.\nAgain."\r\n2|NA\r\n3|007',
        'Bells, as rung;;\n;;\nid;text;\n1;"Élodie, twice.\nAgain.";\n2;NA;\n3;007;',
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "data.csv").write_bytes(saved.encode())
    assert list(read_documents([str(tmp_path)])) == ["Élodie, twice.\nAgain.", "NA", "007"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.tsv", "id\ttext\n1\tOne, two\n2\tx; y\n"),
        ("a.csv", 'text\nOne, two\n"x; y"\n'),
        ("a.csv", "Title\ntext\nOne, two\nx; y"),
    ],
)
def test_a_comma_is_text_between_tabs_and_in_a_lone_column(tmp_path, name, saved):
    (tmp_path / name).write_text(saved)
    assert list(read_documents([str(tmp_path)])) == ["One, two", "x; y"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [(b"id,text\n1,One, two\n", "row 1 has more cells"), (b'text\n"cut', "not a CSV"), (b"text\n\x81\x8d", "UTF-8")],
)
def test_a_csv_file_that_would_be_misread_is_refused(tmp_path, saved, message):
    (tmp_path / "data.csv").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        list(read_documents([str(tmp_path)]))


@pytest.mark.parametrize("content", ["", "\n"])
@pytest.mark.parametrize("name", ["empty.txt", "empty.jsonl", "empty.csv", "empty.json", "folder"])
def test_empty_data_is_refused(tmp_path, name, content):
    path = tmp_path / name
    path.write_text(content) if path.suffix else path.mkdir()
    with pytest.raises(ValueError, match=r"is empty|holds no data|cannot be read"):
        list(read_records(str(path)))


@pytest.mark.parametrize("source", ["missing.txt", "books/missing", "./missing", "no/such/folder"])
def test_a_mistyped_path_is_not_taken_for_a_data_set(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books").mkdir()
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        list(read_records(source))


def test_a_data_set_name_picks_its_split_and_skips_blank_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    for split in ("train", "test"):
        datasets.Dataset.from_dict({"text": ["", f"from {split}"]}).to_parquet(f"corpus/{split}.parquet")
    assert list(read_documents(["corpus:default"])) == ["from train"]
    assert list(read_documents(["corpus::test"])) == ["from test"]
