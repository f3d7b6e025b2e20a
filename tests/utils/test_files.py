from pathlib import Path

import pytest

import dingen
from dingen.utils.files import read_text

PROMPTS = "question,answer\n" + "".join(f"What is {number} at the café?,{number}\n" for number in range(200))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_a_block_of_zeros_is_refused_and_joins_no_rows(encoding):
    path = Path("prompts.csv")
    path.write_text(PROMPTS, encoding)
    assert read_text(path) == PROMPTS
    path.write_text(PROMPTS[:1000] + "\0" * 32 + PROMPTS[1032:], encoding)
    with pytest.raises(dingen.UserError, match="not a text file"):
        read_text(path)


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m\n", "a,b\n1,2\n\x1a"])
def test_control_characters_do_not_make_utf_8_unreadable(text):
    Path("small.txt").write_text(text)
    assert read_text(Path("small.txt")) == text


@pytest.mark.parametrize("end", [b"\r\n\x1a", b"\x1a"])
def test_a_tiny_table_may_end_in_ctrl_z(end):
    Path("log.csv").write_bytes(b"obs_0,action,terminated,reward\r\n1,2,0,3\r\n2,2,1,4" + end)
    assert dingen.load_dataset("log.csv").rewards.tolist() == [3, 4]
