"""Pictures of more than 8 bits, and TIFFs with further pages or bands."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from raymiml.core.errors import InputError
from raymiml.core.limits import LimitError
from raymiml.data.kinds.picture_formats import FULL_RANGE
from raymiml.data.kinds.pictures import (
    Pictures,
    as_picture_files,
    decode_picture,
    measure_picture,
    resolve_range,
)

SHAPE = 24, 32
RAMP = np.linspace(0, 1, 24 * 32).reshape(SHAPE)
GREY = (255 * RAMP).astype(np.uint8)
SPOT = np.pad(np.full((8, 8), 200, np.uint8), ((8, 8), (12, 12)))


def tiff(*pages, **options):
    """Write pages, each an array or a pair of an array and its own options."""
    with tifffile.TiffWriter(content := io.BytesIO()) as writer:
        for page in pages:
            pixels, own = page if isinstance(page, tuple) else (page, {})
            writer.write(pixels, **options | own)
    return content.getvalue()


def by_pillow(pixels, file_format):
    Image.fromarray(pixels).save(content := io.BytesIO(), file_format)
    return content.getvalue()


def shown(content, pixel_range=FULL_RANGE):
    return np.asarray(decode_picture(content, "a", 99, pixel_range, keep_shape=True)).astype(int)


def counts(n_bands=1):
    return np.dstack([(7600 + 200 * RAMP).astype(np.uint16)] * n_bands).squeeze()


DEEP = {
    "16-bit PNG": lambda: by_pillow(counts(), "PNG"),
    "16-bit PGM": lambda: by_pillow(counts(), "PPM"),
    "16-bit JPEG 2000": lambda: by_pillow(counts(), "JPEG2000"),
    "PFM": lambda: by_pillow(np.float32(18 + RAMP), "PPM"),
    "colour PNG": lambda: imagecodecs.png_encode(counts(3)),
    "colour PPM": lambda: b"P6 32 24 65535\n" + counts(3).astype(">u2").tobytes(),
    "colour JPEG 2000": lambda: imagecodecs.jpeg2k_encode(counts(3), level=0),
    "colour TIFF": lambda: tiff(counts(3), compression="lzw", predictor=True),
    "tiled planes": lambda: tiff(
        np.stack([counts()] * 5), photometric="minisblack", planarconfig="separate", tile=(16, 16)
    ),
    "signed": lambda: tiff(np.int16(-1000 + 900 * RAMP)),
    "signed bytes": lambda: tiff(np.int8(-50 + 100 * RAMP)),
    "32 bits": lambda: tiff(np.uint32(4e9 + 200 * RAMP)),
    "tiny doubles": lambda: tiff(1e-9 * RAMP),
    "half floats": lambda: tiff(np.float16(30 * RAMP)),
    "an array": lambda: as_picture_files([np.dstack([280 + RAMP] * 3)])[0],
    "an image": lambda: as_picture_files([Image.fromarray(np.int32(counts()))])[0],
}


@pytest.mark.parametrize("name", DEEP)
def test_a_narrow_range_is_spread_from_black_to_white(name):
    content = DEEP[name]()
    pixels = shown(content, resolve_range([content], "auto"))
    np.testing.assert_allclose(pixels, np.dstack([GREY] * 3), atol=4)


def test_brightness_compares_between_pictures():
    cold, warm = tiff(np.float32(10 + RAMP)), tiff(np.float32(13 + RAMP))
    pixel_range = resolve_range([cold, warm], "auto")
    assert pixel_range == {"float": [[10, 14]]}
    assert shown(cold, pixel_range).max() < 70 < 185 < shown(warm, pixel_range).min()


@pytest.mark.parametrize("mark", [np.nan, np.inf, -9999, 0, 65535, np.finfo("float32").min])
def test_no_data_and_hot_pixels_do_not_widen_the_range(mark):
    pixels = np.float32(counts())
    pixels[:, :20], pixels[2::4, 23::4] = mark, np.arange(18).reshape(6, 3) * 999 + 20_000
    [[low, high]] = (pixel_range := resolve_range([tiff(pixels)], "auto"))["float"]
    assert 7540 < low < 7610 < 7790 < high < 7860
    assert np.ptp(shown(tiff(pixels), pixel_range)[:, 20]) > 150


def test_small_bright_objects_keep_their_brightness():
    pixels = np.random.default_rng(0).integers(100, 120, (90, 90))
    pixels[10:15, 10:15] += 1000
    pixels[50:55, 50:55] += 2000
    content = tiff(np.uint16(pixels))
    seen = shown(content, resolve_range([content], "auto"))
    np.testing.assert_allclose(seen[[0, 12, 52], [0, 12, 52], 0], [0, 128, 255], atol=4)


def test_each_band_and_each_depth_has_its_own_range():
    X = [tiff(np.uint16(100 * RAMP), counts()), tiff(0 * RAMP + 5), tiff(GREY)]
    assert resolve_range(X, "auto") == {"integer": [[0, 100], [7600, 7800]], "float": [[5, 10]]}
    with pytest.raises(InputError, match="a has 3 bands, but the model's pictures have 2"):
        shown(tiff(counts(3)), resolve_range(X, "auto"))


def test_8_bits_are_neither_learned_from_nor_scaled():
    assert resolve_range([tiff(GREY // 4), "absent.jpg"], "auto") == {}
    assert shown(tiff(GREY // 4), {"integer": [[0, 9]]}).max() == 63


def test_another_depth_than_in_training_has_to_fit():
    learned = resolve_range([tiff(counts())], "auto")
    assert (
        shown(tiff(np.float32(counts())), learned).tolist()
        == shown(tiff(counts()), learned).tolist()
    )
    np.testing.assert_array_equal(shown(tiff(GREY * np.uint16(257)), {})[..., 0], GREY)
    assert shown(tiff(RAMP / 51), {}).max() == 5
    for pixels, pixel_range in ((RAMP, learned), (counts(), {}), (18 + RAMP, {})):
        with pytest.raises(InputError, match=r"a has values from .* learned from no such"):
            shown(tiff(pixels), pixel_range)


def test_a_model_without_a_range_gets_what_it_learned_from():
    assert np.unique(shown(tiff(counts()), None)).tolist() == [30]
    assert np.unique(shown(imagecodecs.png_encode(counts(3)), None)).tolist() == [29, 30]
    np.testing.assert_array_equal(shown(tiff(GREY, SPOT), None)[..., 1], GREY)


def test_thumbnails_have_the_range_of_the_model():
    for setting, brightest in (("auto", 255), ([7600, 8000], 128), ({"integer": [[0, 7800]]}, 255)):
        [jpeg] = Pictures().load_thumbnails([tiff(counts())], 99, 9999, {"pixel_range": setting})
        assert np.max(Image.open(io.BytesIO(jpeg))) == pytest.approx(brightest, abs=3)


def as_samples(planes, **options):
    extra = ["unspecified"] * (len(planes) - 1)
    return tiff(np.dstack(planes), photometric="minisblack", extrasamples=extra, **options)


@pytest.mark.parametrize("write", [lambda planes: tiff(*planes), as_samples])
@pytest.mark.parametrize("n_bands", [2, 3, 4, 7])
def test_each_band_shows_in_a_colour_of_its_own(write, n_bands):
    spots = np.eye(n_bands, dtype=np.uint8)[..., None, None] * SPOT
    colours = {tuple(shown(write(list(planes)))[12, 16]) for planes in spots}
    assert len(colours) == n_bands
    assert min(map(max, colours)) > 50
    assert n_bands != 3 or colours == {(200, 0, 0), (0, 200, 0), (0, 0, 200)}


def test_measurements_that_a_writer_has_declared_as_alpha_are_a_band():
    content = tiff(counts(4), extrasamples=["unassalpha"])
    assert resolve_range([content], "auto") == {"integer": [[7600, 7800]] * 4}


def test_a_fourth_band_is_transparency_only_if_the_file_says_so():
    pixels = np.dstack([0 * SPOT] * 3 + [SPOT // 200 * 255])
    for depth in (np.uint8(1), np.uint16(257)):
        assert shown(tiff(pixels * depth, extrasamples=["unassalpha"]))[0, 0].tolist() == [255] * 3
    unspecified = tiff(pixels, photometric="rgb", extrasamples=["unspecified"])
    # The tag ExtraSamples becomes a private one.
    for content in (unspecified, unspecified.replace(b"\x52\x01\x03\0", b"\x52\xfe\x03\0")):
        assert shown(content)[0, 0].max() == 0 < shown(content)[12, 16].max()
    padded = np.dstack([GREY, SPOT, SPOT, 0 * SPOT + 255])
    content = tiff(padded, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(shown(content), padded[..., :3])


@pytest.mark.parametrize(
    "pages",
    [
        [GREY, GREY[::2, ::2], GREY[::4, ::4]],
        [(SPOT[:8, :8], {"subfiletype": 1}), GREY],
        [GREY, (SPOT, {"subfiletype": 1})],
        [GREY, (SPOT > 0, {"subfiletype": 4, "photometric": "mask"})],
    ],
)
def test_pyramids_thumbnails_and_masks_are_no_bands(pages):
    np.testing.assert_array_equal(shown(tiff(*pages)), np.dstack([GREY] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_are_turned_upright(orientation):
    tags = {"extratags": [(274, "H", 1, orientation)]}
    expected = shown(tiff(GREY, **tags))
    np.testing.assert_array_equal(shown(tiff(GREY * np.uint16(257), **tags)), expected)
    np.testing.assert_array_equal(shown(tiff(GREY, GREY, GREY, **tags)), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: tiff(GREY, GREY[1:]), "different sizes"),
        (lambda: tiff(GREY, GREY)[: len(tiff(GREY))], "cut short or damaged after page 1"),
        (lambda: tiff(counts())[:-9], "cannot be decoded"),
        (lambda: tiff(counts(), compression="lzw", rowsperstrip=4)[:-99], "cannot be decoded"),
        (lambda: tiff(counts(), compression="png"), "compression is PNG"),
    ],
)
def test_a_tiff_that_would_lose_a_part_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        shown(content())


def test_all_pages_count_towards_the_limits():
    assert measure_picture(tiff(GREY, GREY), "a").n_pixels == 2 * GREY.size
    blank = np.zeros((2048, 2048), np.uint8)
    with pytest.raises(LimitError, match="bytes of memory"):
        shown(tiff(*[blank] * 12, compression="zstd", rowsperstrip=2048))
    with pytest.raises(LimitError, match="1,024 bands"):
        shown(as_samples([GREY[:2, :2]] * 1025))
