import gzip
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dingen
from dingen.tasks.images.files import ImageFiles
from dingen.utils.cache import cached_rows
from tests.support.images import write_bars


def dataset(path, **settings):
    return ImageFiles(ImageFiles.Config(type="images", path=str(path), **settings), None)


def save(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4), len(name))).save(name, **options)


def texts_of(images):
    return [images.texts[own] for own in images.text_ids]


def test_sizes_modes_and_extensions_are_brought_to_one_shape():
    save("in/a_grey.PNG", Image.new("L", (20, 8), 100))
    save("in/b_colour.JPG", Image.new("RGB", (8, 30), (200, 0, 0)), quality=100)
    save("in/c_alpha.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)))
    save("in/d_deep.png", Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)))
    save("in/e_palette.gif", Image.new("P", (8, 8), 0), transparency=0)
    save("in/f_print.jpeg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), quality=100)
    for junk in ("in/._a_grey.PNG", "in/.ipynb_checkpoints/a.png", "in/__MACOSX/a.png", "in/Thumbs.db"):
        Path(junk).parent.mkdir(exist_ok=True)
        Path(junk).write_bytes(b"junk")
    images = dataset("in").images()
    assert (images.pixels.shape, images.texts, images.classes) == ((6, 3, 8, 8), ("",), ())
    expected = [[100] * 3, [200, 0, 0], [255] * 3, [100] * 3, [255] * 3, [0, 255, 255]]
    np.testing.assert_allclose(images.pixels.mean((2, 3)), expected, atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_turned_photo_loads_upright(suffix):
    upright = np.arange(24, dtype=np.uint8).reshape(6, 4) * 10
    exif = Image.Exif()
    exif[0x0112] = 6
    save(f"in/turned.{suffix}", Image.fromarray(np.rot90(upright)), exif=exif, lossless=True)
    np.testing.assert_array_equal(dataset("in", channels=1).images().pixels[0, 0], upright)


def test_a_long_image_is_cut_to_its_middle_and_not_squeezed():
    save("in/long.png", Image.fromarray(np.repeat([[0, 200, 0]] * 4, 4, axis=1).astype(np.uint8)))
    assert (dataset("in", size=4).images().pixels == 200).all()


def test_a_damaged_or_oversized_image_is_named():
    save("cut/good.png")
    save("cut/half.png", Image.effect_noise((64, 64), 50))
    Path("cut/half.png").write_bytes(Path("cut/half.png").read_bytes()[:900])
    save("huge/poster.png", Image.new("1", (9000, 9000)))
    save("text/good.png")
    Path("text/page.jpg").write_text("<html>404</html>")
    for folder, message in (
        ("cut", "half.png is damaged"),
        ("huge", "poster.png has over 80 million pixels"),
        ("text", "page.jpg is damaged"),
    ):
        with pytest.raises(dingen.UserError, match=message):
            dataset(folder).images()


def test_folders_give_classes_and_the_held_out_images():
    for name in ("train/10/a.png", "train/9/deeper/b.png", "Val/9/c.png"):
        save(f"in/{name}")
    train, test = dataset("in", class_names=["nine", "ten"], caption="a {}").split()
    assert (train.classes, texts_of(train), texts_of(test)) == (
        ("a nine", "a ten"),
        ["a ten", "a nine"],
        ["a nine"],
    )
    save("in/train/loose.png")
    with pytest.raises(dingen.UserError, match=r"loose\.png lie in no class"):
        dataset("in").images()


def test_copies_of_an_image_are_held_out_together():
    folder = write_bars()
    for file in list(folder.rglob("*.png")):
        file.with_stem(f"copy of {file.stem}").write_bytes(file.read_bytes())
    train, test = dataset(folder).split()
    assert (len(train), len(test)) == (72, 8)
    assert not {own.tobytes() for own in train[:]} & {own.tobytes() for own in test[:]}


@pytest.mark.parametrize(
    "files",
    [
        {"captions.csv": 'file_name,caption\nA.png,"café, open"\nmore/b.png,two\nmore/b.png,three'},
        {
            "Captions.TXT": "File Name;Text\r\nC:\\data\\a.PNG; cafe\u0301,  open "
            "\r\nb;two\r\n./more/b.png;three\r\n"
        },
        {
            "metadata.jsonl": '{"file_name": "A.png", "text": "café, open"}\n'
            '{"file_name": "b.png", "text": ["two", "three"]}'
        },
        {"captions.json": json.dumps({"A.png": "café, open", "more/b.png": ["two", "three"]})},
    ],
)
def test_captions_are_found_however_they_are_written(files):
    save("in/A.png")
    save("in/more/b.png")
    for name, text in files.items():
        Path("in", name).write_text(text, encoding="utf-8")
    images = dataset("in").images()
    assert (texts_of(images), images.rows.tolist()) == (["café, open", "two", "three"], [0, 1, 1])
    assert not images.has_classes


def test_a_missing_caption_and_a_missing_image_are_named():
    save("in/a.png")
    save("in/b.png")
    Path("in/a.txt").write_text("one\n")
    with pytest.raises(dingen.UserError, match=r"no caption for b\.png"):
        dataset("in").images()
    Path("in/b.txt").write_text("two")
    assert dataset("in").images().texts == ("one", "two")
    for rows, message in (
        ("a.png,x\nb.png,", r"no caption for b\.png"),
        ("c.png,x", r"line 2 names 'c\.png'"),
    ):
        Path("in/labels.csv").write_text(f"file,label\n{rows}")
        with pytest.raises(dingen.UserError, match=message):
            dataset("in").images()
    Path("in/labels.csv").write_text("file,label\na.png,dog\nb.png,cat")
    assert dataset("in").images().classes == ("cat", "dog")


def write_idx(name, array, packed=False):
    raw = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
    Path(name).write_bytes(gzip.compress(raw) if packed else raw)


def test_idx_files_load_packed_or_not():
    pixels = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
    write_idx("train-images-idx3-ubyte.gz", pixels[:3], packed=True)
    write_idx("train-images-idx3-ubyte", pixels[:3])
    write_idx("train-labels.idx1-ubyte", np.array([1, 0, 1], np.uint8))
    write_idx("t10k-images-idx3-ubyte.gz", pixels[3:])
    write_idx("t10k-labels-idx1-ubyte.gz", np.array([0, 0], np.uint8), packed=True)
    train, test = dataset(".").split()
    np.testing.assert_array_equal(np.concatenate([train[:], test[:]])[:, 0], pixels)
    assert (texts_of(train), texts_of(test)) == (["1", "0", "1"], ["0", "0"])
    assert dataset(".", size=2, channels=3).images().pixels.shape == (5, 3, 2, 2)
    Path("train-labels.idx1-ubyte").write_bytes(Path("train-labels.idx1-ubyte").read_bytes()[:-1])
    with pytest.raises(dingen.UserError, match=r"train-labels.*2 values for the shape \(3,\)"):
        dataset(".").images()


def test_a_file_changed_behind_its_size_and_date_is_decoded_again():
    save("in/a.bmp", Image.new("L", (4, 4), 1))
    before, stamp = dataset("in").images(), Path("in/a.bmp").stat()
    save("in/a.bmp", Image.new("L", (4, 4), 2))
    os.utime("in/a.bmp", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = dataset("in").images()
    assert (before.pixels.max(), after.pixels.max(), before.digest != after.digest) == (1, 2, True)


def test_the_cache_computes_once_and_again_if_it_is_damaged(caplog):
    calls = []

    def rows():
        return cached_rows("squares", ["key"], 5, lambda own: calls.append(own) or np.arange(5)[own] ** 2, 3)

    path = Path(rows().filename)
    assert (rows().tolist(), len(calls)) == ([0, 1, 4, 9, 16], 2)
    path.write_bytes(path.read_bytes()[:-3])
    assert (rows().tolist(), len(calls)) == ([0, 1, 4, 9, 16], 4)
    assert "damaged" in caplog.text
