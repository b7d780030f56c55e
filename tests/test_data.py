import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from grpo_debug import data
from grpo_debug.data import DataError

ROWS = [{"prompt": 'Café, "two"\nlines?', "answer": 12, "id": "007"}, {"prompt": "42", "answer": -3, "id": "8"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer,id\n"Café, ""two""\nlines?",12,007\n42,-3,8\n'


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [{"prompt": row.prompt, **row.columns} for row in data.read(folder / name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.json", LINES.strip()),
        ("a.jsonl", ("\n" + LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("cp1252")),
        ("a.csv", 'My prompts;;\n\n Prompt ;answer;id;\n"Café, ""two""\nlines?"; 12 ;007;\n;;;\n42;-3;8;'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_numbers_that_stay_text_are_warned_of(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "```csv\nprompt;plain;comma\na;0.5;1\nb;2;0,5\n```")
    assert [(row["plain"], row["comma"]) for row in rows] == [(0.5, "1"), (2.0, "0,5")]
    assert "line 4: '0,5' is no plain number" in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected", "warning"),
    [
        ("5 0.5 -2", [5, 0.5, -2], ""),
        ("5 2.300", ["5", "2.300"], "line 3: as a number, '2.300' would become 2.3"),
        ("5E-01 2", ["5E-01", "2"], "line 2: as a number"),
    ],
)
def test_a_gold_answer_stays_as_it_was_typed(tmp_path, caplog, cells, expected, warning):
    rows = read(tmp_path, "a.csv", "prompt,answer\n" + "".join(f"q,{cell}\n" for cell in cells.split()))
    assert repr([row["answer"] for row in rows]) == repr(expected)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("#DIV/0!", "a spreadsheet's error"),
        ("2-Jan", "a date"),
        ("1,23457E+15", "a long number whose last digits are lost"),
        ("FALSE", "as text"),
        ("1.234", "If it only groups digits"),
    ],
)
def test_a_cell_that_a_spreadsheet_changed_is_named(tmp_path, caplog, cell, words):
    read(tmp_path, "a.csv", f"prompt;answer\nq;x+1\nq;{cell}\nq;3/4\n")
    (message,) = caplog.messages
    assert f"line 3: {cell!r} in `answer`" in message and words in message


@pytest.mark.parametrize("total", ['Total,"1,009",', ",9,GRAND TOTAL:"])
def test_a_closing_total_is_no_prompt(tmp_path, caplog, total):
    assert read(tmp_path, "a.csv", CSV + total) == ROWS
    assert "line 5: the closing row is a total" in caplog.text


def test_a_saved_dataset(tmp_path):
    from datasets import Dataset, DatasetDict

    DatasetDict({"train": Dataset.from_list(ROWS)}).save_to_disk(tmp_path, num_shards={"train": 2})
    for folder in (tmp_path, tmp_path / "train"):
        assert [{"prompt": row.prompt, **row.columns} for row in data.read(folder)] == ROWS
    with pytest.raises(DataError, match="no `test` split, only train"):
        data.read(tmp_path, "test")
    next(tmp_path.glob("train/*.arrow")).write_bytes(b"junk")
    with pytest.raises(DataError, match="not a whole saved dataset"):
        data.read(tmp_path)


def test_parquet_with_chats(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "truth": {"value": 1}}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    assert read(tmp_path, "a.parquet", content) == rows
    assert read(tmp_path, "a.csv", f'prompt\n"{rows[0]["prompt"]}"') == [{"prompt": rows[0]["prompt"]}]
    with pytest.raises(DataError, match="not a whole Parquet file"):
        read(tmp_path, "a.parquet", content[:-9])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", LINES + '{"prompt": "cut', "line 3: not valid JSON"),
        ("a.jsonl", LINES + '{"question": "a"}', r"line 3: there is no `prompt`, only \['question'\]"),
        ("a.json", '[{"prompt": "a"}, {"prompt": null}]', "item 2: the prompt is None"),
        ("a.json", '[{"prompt": [{"role": "user"}]}]', "messages with a role and content"),
        ("a.json", '["a"]', "must be an object"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.csv", "prompt\n[{'role': 'user'}\n", "line 2: the prompt begins like a list of messages"),
        ("a.csv", "question\na\n", "no `prompt` column"),
        ("a.csv", CSV + "one, two,3,4\n", "line 5: 4 cells under 3 columns"),
        ("a.csv", CSV + '"open,1,2\n', "line 5: unexpected end"),
        ("a.csv", CSV + ",1,2\n", "line 5: the prompt is ''"),
        ("a.csv", "prompt,a,a\nx,1,2\n", "two columns named 'a'"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\xff\x00", "not text"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(data.LARGEST_FILE + 1)
    with pytest.raises(DataError, match="over 1 GiB"):
        data.read(tmp_path / "a.jsonl")


@given(st.lists(st.text(' a,;"\n\té\u2028', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_any_prompt_survives_csv(tmp_path_factory, prompts, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "n"), *((prompt, 1) for prompt in prompts)])
    assert read(tmp_path_factory.getbasetemp(), "a.csv", text.getvalue()) == [{"prompt": p, "n": 1} for p in prompts]


@given(st.sampled_from([("a.csv", CSV), ("a.jsonl", LINES)]), st.integers(0, 80), st.binary(max_size=4))
def test_a_mangled_file_gives_rows_or_a_clear_error(tmp_path_factory, file, place, junk):
    name, content = file[0], file[1].encode()
    try:
        outcome = read(tmp_path_factory.getbasetemp(), name, content[:place] + junk + content[place + 2 :])
    except DataError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else all(row["prompt"] for row in outcome)
