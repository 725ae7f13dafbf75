import sys

import numpy as np
import pytest
from PIL import Image, ImageFile

from raymiml import read_dataset
from raymiml.data.kinds import picture_formats
from raymiml.data.kinds.pictures import decode_picture
from tests.helpers import cli, python


def seen(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(decode_picture(path.read_bytes(), path.name, 1000, keep_shape=True))


@pytest.mark.parametrize(
    ("mode", "colour", "name", "shown"),
    [
        ("L", 100, "a.png", (100, 100, 100)),
        ("1", 1, "a.bmp", (255, 255, 255)),
        ("I;16", 100 * 257, "a.png", (100, 100, 100)),
        ("I;16", 100 * 257, "a.tif", (100, 100, 100)),
        ("F", 0.4, "a.tif", (102, 102, 102)),
        ("CMYK", (255, 0, 0, 0), "a.jpg", (0, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "a.png", (255, 255, 255)),
        ("LA", (0, 128), "a.png", (127, 127, 127)),
    ],
)
def test_colours_are_a_viewers(mode, colour, name, shown, tmp_path):
    pixels = seen(Image.new(mode, (8, 6), colour), tmp_path / name)
    np.testing.assert_allclose(pixels, np.broadcast_to(shown, (6, 8, 3)), atol=2)


@pytest.mark.parametrize(
    "ending", ["jfif", "JPE", "apng", "pnm", "jp2", "qoi", "dib", "pcx", "tga"]
)
def test_a_less_usual_ending_is_a_picture(ending, tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "a.png")
    pixels = seen(Image.new("RGB", (8, 6), (200, 100, 0)), tmp_path / f"b.{ending}")
    np.testing.assert_allclose(pixels[0, 0], (200, 100, 0), atol=2)
    assert read_dataset(tmp_path).ids == ["a.png", f"b.{ending}"]


def test_a_camera_held_sideways_gives_an_upright_picture(tmp_path):
    picture, exif = Image.new("RGB", (32, 16)), Image.Exif()
    picture.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    pixels = seen(picture, tmp_path / "a.jpg", exif=exif)
    assert pixels.shape == (32, 16, 3)
    assert pixels[:14].min() > 240 > 15 > pixels[18:].max()


def test_a_jpeg_that_is_cut_short_is_found_at_the_smallest_scale(tmp_path):
    seen(Image.effect_noise((256, 256), 50), tmp_path / "a.jpg")
    with pytest.raises(ValueError, match="truncated"):
        decode_picture((tmp_path / "a.jpg").read_bytes()[:-500], "a.jpg", 1)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "I;16", "1"])
@pytest.mark.parametrize("size", [16, 100])
def test_strips_give_the_pixels_of_the_whole(mode, size, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).bytes(4 * 50 * 70)
    picture = Image.frombytes(mode, (50, 70), noise)
    if mode == "P":
        picture.putpalette(noise[:768])
        picture.info["transparency"] = noise[:256]
    whole = Image.fromarray(seen(picture, tmp_path / "a.png"))
    monkeypatch.setattr(picture_formats, "STRIP_PIXELS", 50 * 8)
    in_strips = decode_picture((tmp_path / "a.png").read_bytes(), "a.png", size)
    np.testing.assert_array_equal(in_strips, whole.resize((size, size), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("shape", [(2**21, 1), (1, 2**21)])
def test_a_picture_of_one_long_line_is_decoded(shape, tmp_path):
    assert seen(Image.new("L", shape, 100), tmp_path / "a.png").tolist()[0][0] == [100] * 3


_MEASURE = """
import re, sys
from raymiml.data.kinds.pictures import Pictures

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before = peak()
assert not Pictures().check_loading(sys.argv[1:]).errors
assert Pictures().load_thumbnails(sys.argv[1:2], 240, 50_000, {"pixel_range": "auto"})[0]
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_large_pictures_take_the_memory_of_one(tmp_path):
    side, files = 6000, [tmp_path / "a.png", tmp_path / "b.png"]
    Image.new("RGBA", (side, side), (9, 9, 9, 99)).save(files[0], compress_level=1)
    files[1].write_bytes(files[0].read_bytes())
    assert int(python("-c", _MEASURE, *files).stdout) < 1.5 * 4 * side**2


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_is_not_blamed_on_the_picture(error, tmp_path, monkeypatch):
    def fail(picture):
        raise error

    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    assert "a.png: there is not enough memory" in cli("inspect", tmp_path, status=1).stderr
