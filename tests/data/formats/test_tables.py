"""CSV and Parquet files as people save them."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import dingen
from tests.support.logs import assert_holds, columns, csv_text, episodes, flat, renamed, warns, without_finals

KNOWN = episodes()
TABLE = columns(flat(KNOWN, "next_observations")) | {"episode": np.repeat(range(4), [5, 3, 6, 4])}
CLEAN = csv_text(TABLE)
HEADER, _, BODY = CLEAN.partition("\n")


def load(text, encoding="utf-8", **options):
    Path("log.csv").write_bytes(text.encode(encoding))
    return dingen.load_dataset("log.csv", **options)


def with_header(change):
    return ",".join(map(change, HEADER.split(","))) + "\n" + BODY


SAVED = {
    **{
        f"separator {separator!r}": csv_text(TABLE, separator)
        for separator in (";", "\t", "|", " ", "   ", ", ", ":")
    },
    "decimal commas": csv_text(TABLE, ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "pandas index": csv_text({"": range(18)} | TABLE),
    "index read and saved again": csv_text({"": range(18), "Unnamed: 0": range(18)} | TABLE),
    "r row names": HEADER + "\n" + "".join(f'"{n}",{row}\n' for n, row in enumerate(BODY.splitlines(), 1)),
    "title case": with_header(lambda name: f" {name.replace('_', ' ').title()} "),
    "brackets": with_header(lambda name: re.sub(r"_(\d)", r"[\1]", name.upper())),
    "counted from one": with_header(lambda name: re.sub(r"_(\d)", lambda m: str(int(m[1]) + 1), name)),
    "columns reversed": csv_text(dict(reversed(TABLE.items()))),
    "excel flags": CLEAN.replace("True", "TRUE").replace("False", "FALSE"),
    "german flags": CLEAN.replace("True", "WAHR").replace("False", "FALSCH"),
    "yes and no": CLEAN.replace("True", "yes").replace("False", "No"),
    "float flags": CLEAN.replace("True", "1.0").replace("False", "0"),
    "blank for false": CLEAN.replace("True", "1").replace("False", ""),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,,,,,,\n"),
    "title": "Observations, actions and rewards\nExported 2024-05-01,,,\n\n" + CLEAN,
    "title with every word": "states,actions,rewards,terminals,timeouts,episodes,tasks\n\n" + CLEAN,
    "separator hint": "sep=;\n" + csv_text(TABLE, ";"),
    "savetxt": "# " + csv_text(TABLE, " "),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "header twice": CLEAN.replace("True,False,0\n", f"True,False,0\n{HEADER}\n"),
    "comments and a fence": f"```csv\n{CLEAN}# Stopped after 4 episodes, at 12:00\n```\n",
    "negatives in brackets": re.sub(r"-([\d.]+)", r"(\1)", CLEAN),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "scientific": re.sub(r"-?\d+\.\d+", lambda number: f"{float(number[0]):.6E}", CLEAN),
}


@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_episodes(form):
    store = load(SAVED[form])
    assert_holds(store, without_finals(KNOWN))
    assert store.provenance.warnings == ()


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *(
            (encoding, "Größe")
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")
        ),
        ("gbk", "奖励"),
        ("cp932", "報酬の合計"),
    ],
)
def test_encodings(encoding, name):
    text = csv_text(TABLE | {"task": [name] * 18})
    store = load(text, encoding)
    assert_holds(store, without_finals(KNOWN))
    assert store.provenance.task_names == (name,) or encoding in ("gbk", "cp932")


def test_columns_are_ordered_by_number_and_not_as_text():
    table = {f"obs_{i}": [i, i] for i in sorted(range(12), key=str)}
    store = load(
        csv_text(table | {"action": [0, 1], "action_prob": [0.5] * 2, "reward": [1, 1], "done": [0, 1]})
    )
    assert store.observations[0].tolist() == list(range(12))
    assert (store.actions.tolist(), store.provenance.discrete) == ([[0], [1]], True)
    assert warns(store, "not used: action_prob")


def test_other_names_are_mapped(cli):
    table = renamed(TABLE, obs_0="X pos", obs_1="joint_a", obs_2="joint_b", reward="Score")
    assert_holds(
        load(csv_text(table), columns={"observations": "x_pos,joint_*", "reward": "score"}),
        without_finals(KNOWN),
    )
    outcome = cli("data", "info", "log.csv", "--column", "obs=X pos,joint*", "--column", "rewards=Score")
    assert re.search(r"obs_shape +\[3\]", outcome.stdout)
    assert "--column observations=NAME" in cli("data", "info", "log.csv").stderr
    assert "Did you mean 'rewards'" in cli("data", "info", "log.csv", "--column", "rewrd=Score").stderr


def test_arrays_in_one_cell():
    arrays = flat(KNOWN, "next_observations")
    table = {
        "obs": [f'"{row}"' for row in arrays["observations"]],
        "action": [f'"{row.tolist()}"' for row in arrays["actions"]],
    }
    assert_holds(load(csv_text(table | {key: TABLE[key] for key in list(TABLE)[5:]})), without_finals(KNOWN))


@pytest.mark.parametrize("with_numbers", [True, False])
def test_a_last_row_with_only_the_final_observation(with_numbers):
    lines, rows = [HEADER], iter(BODY.splitlines())
    for number, episode in enumerate(KNOWN):
        lines += [next(rows) for _ in episode.rewards]
        lines.append(",".join(map(str, episode.final_observation)) + f",,,,,,{number}")
    assert_holds(load("\n".join(line if with_numbers else line.rpartition(",")[0] for line in lines)), KNOWN)


def test_a_file_cut_between_two_lines_is_warned_of():
    assert warns(load(CLEAN[: CLEAN.rindex("\n", 0, -1) + 1]), "1 episodes have no end flag")


@pytest.mark.parametrize("twin", ["e\u0301 a", "\u00e9\u00a0a", "\u00e9 \uff41"])
def test_a_tasks_name_in_another_unicode_form_is_the_same_task(twin):
    assert_holds(load(csv_text(TABLE | {"task": [twin] + ["\u00e9 a"] * 17})), without_finals(KNOWN))


def test_episode_numbers_restart_in_each_task():
    table = TABLE | {"episode": np.repeat([0, 1, 0, 1], [5, 3, 6, 4]), "task": np.repeat([7, 3], [8, 10])}
    known = [
        replace(episode, task=task) for episode, task in zip(without_finals(KNOWN), (7, 7, 3, 3), strict=True)
    ]
    assert_holds(load(csv_text(table)), known)


@pytest.mark.parametrize(
    ("rows", "rewards"),
    [
        ("0,5;1;1.234;0\n0,5;1;1.234,5;0\n1;1;1 000,5;1", [1234, 1234.5, 1000.5]),
        ("0.5;1;1.234;0\n0.5;1;1,234.5;0\n1;1;1,234;1", [1.234, 1234.5, 1234]),
        ("1;1;1,250;1", [1.25]),
    ],
)
def test_thousands_are_told_from_decimals_by_the_rest_of_the_file(rows, rewards):
    assert load(f"obs;action;reward;done\n{rows}\n").rewards.tolist() == pytest.approx(rewards)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER + "\n", "holds no steps"),
        (CLEAN[:-20], "line 19 has . cells, but the header has 9. It may be cut off"),
        (CLEAN.replace(".", ","), "line 2 has 15 cells.*needs quotes"),
        (CLEAN.replace("obs_1", "obs_4"), "none with the number 1"),
        (CLEAN.replace("obs_1", "OBS 0").replace("obs_2", "obs_1"), "two columns named"),
        (CLEAN.replace("action", "move"), "no 'actions', only obs_0"),
        (csv_text(TABLE | {"task": ["Up"] + ["up."] * 17}), "task has both 'Up' and 'up.'"),
        (BODY, "has no header"),
        (CLEAN.replace("True", "maybe", 1), "line 6: terminated is 'maybe', which is neither"),
        (
            CLEAN.replace(str(TABLE["obs_0"][2]), "#DIV/0!"),
            "line 4: obs_0 is '#DIV/0!', which is not a number",
        ),
        (CLEAN.replace(str(TABLE["obs_1"][2]), ""), "line 4: obs_1 is empty, NaN"),
        (CLEAN.replace(str(TABLE["reward"][3]), "NaN"), "line 5: reward is empty, NaN"),
        (CLEAN.replace(",2\n", ",\n", 1), "line 10: episode is empty"),
        (
            'obs,action,reward,done\n1,1,"1,234",1\n',
            "line 2: reward is '1,234', in which ',' may mark decimals or",
        ),
    ],
)
def test_a_fault_is_named_by_line_and_column(text, words):
    with pytest.raises(dingen.UserError, match=rf"log\.csv.*{words}"):
        load(text)


def load_parquet(table):
    pyarrow.parquet.write_table(pyarrow.table(table), "log.parquet", row_group_size=7)
    return dingen.load_dataset("log.parquet")


def test_parquet_lists_structs_and_text():
    arrays = flat(KNOWN, "next_observations")
    table = {
        "Observation": [{"speed": row[2], "arm": row[:2].tolist()} for row in arrays["observations"]],
        "Action": arrays["actions"].tolist(),
        "Reward": [str(reward).replace(".", ",") for reward in arrays["rewards"]],
        "terminated": [True if flag else None for flag in arrays["terminals"]],
        "truncated": ["yes" if flag else "no" for flag in arrays["timeouts"]],
        "task": pyarrow.array(["reach"] * 18).dictionary_encode(),
        "__index_level_0__": range(18),
    }
    assert_holds(store := load_parquet(table), without_finals(KNOWN))
    assert (store.provenance.task_names, store.provenance.warnings) == (("reach",), ())
    with pytest.raises(dingen.UserError, match=r"row 1 .*Action is empty"):
        load_parquet(table | {"Action": [[1.0, 2.0], None] * 9})
    with pytest.raises(dingen.UserError, match="Action are not lists of numbers of one length"):
        load_parquet(table | {"Action": [[1.0, 2.0], [1.0]] * 9})


def test_without_pyarrow_the_install_line_is_given(monkeypatch):
    load_parquet(TABLE)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(dingen.UserError, match=r"pip install 'dingen\[parquet\]'"):
        dingen.load_dataset("log.parquet")
