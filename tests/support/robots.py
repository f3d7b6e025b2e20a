"""LeRobot's datasets, laid out as its own programs do."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import dingen
from tests.support.logs import episodes

KNOWN = episodes()
SENTENCES = ["Stack the cups.", "Öffne die Tür."]
CAMERA = "observation.images.top"


def refusal(path, **columns):
    with pytest.raises(dingen.UserError) as caught:
        dingen.load_dataset(path, columns=columns)
    return str(caught.value)


def write_table(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_lerobot(version, **changes):
    """Episodes 0 and 2 are of the first task. In version 3, two episodes share each table."""
    tables = [
        {
            "observation.state": episode.observations[:, 1:].tolist(),
            "observation.environment_state": episode.observations[:, 0],
            "action": episode.actions.tolist(),
            "next.reward": episode.rewards,
            "frame_index": np.arange(len(episode.rewards)),
            "episode_index": np.full(len(episode.rewards), number),
            "task_index": np.full(len(episode.rewards), number % 2),
        }
        for number, episode in enumerate(KNOWN)
    ]
    features = {key: {"dtype": "int64" if "index" in key else "float32"} for key in tables[0]}
    info = {"codebase_version": version, "chunks_size": 3, "total_episodes": 4, "total_frames": 18, "fps": 30}
    info["features"] = features | {
        CAMERA: {"dtype": "video"},
        "observation.depth": {"dtype": "uint16", "shape": [24, 32]},
    }
    lengths = [len(episode.rewards) for episode in KNOWN]
    Path("set/meta").mkdir(parents=True)
    if version == "v2.1":
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/{video_key}/episode_{episode_index:06d}.mp4"
        for number, table in enumerate(tables):
            write_table(f"set/data/chunk-00{number // 3}/episode_00000{number}.parquet", table)
        for name, rows in (
            ("episodes", [{"episode_index": n, "length": length} for n, length in enumerate(lengths)]),
            ("tasks", [{"task_index": n, "task": sentence} for n, sentence in enumerate(SENTENCES)]),
        ):
            Path(f"set/meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/file-{file_index:03d}.mp4"
        for file, (first, second) in enumerate((tables[:2], tables[2:])):
            # The order of the rows is not to be relied on.
            joined = {key: [*first[key], *second[key]][::-1] for key in first}
            write_table(f"set/data/chunk-000/file-00{file}.parquet", joined)
        places = {"data/chunk_index": [0] * 4, "data/file_index": [0, 0, 1, 1]}
        # The first video has episode 1 before episode 0, and the second begins with two frames of neither.
        starts = np.array([3, 0, 2, 8])
        clips = {"chunk_index": [0] * 4, "file_index": [0, 0, 1, 1], "from_timestamp": starts / 30}
        clips["to_timestamp"] = (starts + lengths) / 30
        places |= {f"videos/{CAMERA}/{key}": column for key, column in clips.items()}
        listed = {"episode_index": range(4), "length": lengths, **places}
        write_table("set/meta/episodes/chunk-000/file-000.parquet", listed)
        write_table("set/meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": SENTENCES})
    Path("set/meta/info.json").write_text(json.dumps(info | changes))
    return "set"
