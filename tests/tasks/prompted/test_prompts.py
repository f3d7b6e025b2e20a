"""Files of prompts."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import dingen
from dingen.config.validate import validate_section

ROWS = [
    {"question": 'Is 1, or "2", the café\'s\nnumber?', "answer": "007"},
    {"question": "=1+1; then?", "answer": "2"},
]
CSV = 'question,answer\n"Is 1, or ""2"", the café\'s\nnumber?",007\n=1+1; then?,2\n'
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def read(path, **settings):
    return dingen.DATASET_REGISTRY.build(
        validate_section("dataset", {"type": "prompts", "path": str(path), **settings}), None
    ).prompts()


def everything(path, **settings):
    Path("other.jsonl").write_text('{"prompt": "other", "question": "other", "answer": 1}')
    return [(own.text, own.answer) for own in read(path, test_path="other.jsonl", **settings)[0]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\n\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n",
        json.dumps(ROWS, indent=2),
        f"```json\n// exported\n{LINES}\n```",
        CSV,
        f"Questions, week 3\n\n{CSV}",
        CSV.replace("question,answer", " Question , Answer ,").replace("\n", "\r\n") + ",,\r\n",
        'sep=;\nquestion;answer\n"Is 1, or ""2"", the café\'s\nnumber?";007\n"=1+1; then?";2',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_text(text, encoding):
    Path("file.txt").write_bytes(text.encode(encoding))
    assert everything("file.txt") == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("home", ["grade_school_math/data", "main"])
def test_gsm8ks_folders_give_their_own_split(home):
    Path("gsm8k", home).mkdir(parents=True)
    Path("gsm8k/socratic").mkdir()
    for name, rows in (("train", ROWS[:1]), ("test", ROWS[1:])):
        if home == "main":
            for folder, own in ((home, rows), ("socratic", [{"question": "no"}])):
                pyarrow.parquet.write_table(
                    pyarrow.Table.from_pylist(own), f"gsm8k/{folder}/{name}-00000-of-00001.parquet"
                )
        else:
            Path("gsm8k", home, f"{name}.jsonl").write_text(json.dumps(rows[0]))
            Path("gsm8k", home, f"{name}_socratic.jsonl").write_text('{"question": "no"}')
    assert [[own.answer for own in prompts] for prompts in read("gsm8k")] == [["007"], ["2"]]


def test_named_columns_turns_a_system_turn_and_a_suffix():
    turns = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    Path("file.jsonl").write_text(
        "\n".join(json.dumps({"chat": own, "gold": 0, "start": "So "}) for own in (turns, "d"))
    )
    columns = {"prompt": "chat", "answer": "gold", "prefill": "start"}
    train, test = read("file.jsonl", columns=columns, system="s", suffix="!")
    prompt = min(*train, *test, key=lambda own: own.text)
    assert (prompt.text, prompt.answer, prompt.prefill, prompt.columns["gold"]) == ("c!", "0", "So ", 0)
    assert [turn["content"] for turn in prompt.earlier_turns] == ["s", "a", "b"]


def test_no_held_out_prompt_is_trained_on_whatever_the_order_and_the_copies(caplog):
    lines = [json.dumps({"prompt": f"q{spaces}{number}"}) for number in range(30) for spaces in (" ", "  ")]
    splits = []
    for order in (lines, lines[::-1]):
        Path("file.jsonl").write_text("\n".join(order))
        splits.append([{own.identity for own in prompts} for prompts in read("file.jsonl")])
    assert (splits[0], [len(own) for own in splits[0]]) == (splits[1], [27, 3])
    Path("test.jsonl").write_text(lines[0])
    assert len(read("file.jsonl", test_path="test.jsonl")[0]) == 58
    assert "2 prompts of" in caplog.text


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "holds no prompts"),
        ("question,answer\n", {}, "holds no prompts"),
        ("text,answer\na,1", {}, "no column 'prompt'.*dataset.columns.prompt.*answer, text"),
        (CSV, {"columns": {"answer": "answr"}}, "no column 'answr'.*Did you mean 'answer'"),
        (CSV + "a, b,3", {}, "line 5 has 3 cells, but the header has 2"),
        (CSV + '"a,3\nb,4', {}, "line 5 has a stray or unclosed quote"),
        (CSV + ",3", {}, "line 5 has no prompt in 'question'"),
        ("prompt,prompt\na,b", {}, "two columns named 'prompt'"),
        (LINES + '\n{"question": "cut', {}, "line 3 is not JSON"),
        (LINES + "\n7", {}, "line 3 is no object"),
        (LINES + '\n{"answer": 1}', {}, "line 3 has no prompt"),
        (LINES, {"test_size": 2}, "leaves none to train on"),
        (LINES, {"test_path": "file.txt"}, "is also in"),
        (LINES, {"test_path": "absent.csv"}, "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_line(text, settings, message):
    Path("file.txt").write_text(text, encoding="utf-8")
    with pytest.raises(dingen.UserError, match=message):
        read("file.txt", **settings)
