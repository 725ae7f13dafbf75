import numpy as np
import pytest
from PIL import Image

from raymiml.data.pictures import decode_picture


def seen(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(decode_picture(path.read_bytes(), path.name, 1000))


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
