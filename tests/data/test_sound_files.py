"""A recording is as long as what decodes, whatever its header says."""

import io
import struct

import av
import numpy as np
import pytest
import soundfile

from raymiml import read_dataset
from raymiml.core.errors import InputError
from raymiml.core.limits import LimitError
from raymiml.data.kinds import recordings
from raymiml.data.kinds.sound_containers import Content
from raymiml.data.kinds.sound_decoding import decoding

RATE = 16_000
# Each format's name for the sound, where its size stands after that, and the size's form.
SIZES = {
    "WAV": (b"data", 4, "<I"),
    "RF64": (b"ds64", 16, "<Q"),
    "W64": (b"data", 16, "<Q"),
    "AIFF": (b"SSND", 4, ">I"),
    "CAF": (b"data", 4, ">Q"),
}
TRAILERS = {
    "WAV": b"LIST\x20\0\0\0" + b"INFO" * 8,
    "RF64": b"LIST\x20\0\0\0" + b"INFO" * 8,
    "W64": b"list" + bytes(12) + struct.pack("<Q", 56) + b"INFO" * 8,
    "AIFF": b"ANNO\0\0\0\x20" + b"dawn" * 8,
    "CAF": b"info" + struct.pack(">Q", 12) + b"\0\0\0\1key\0dawn"[:11] + b"\0",
}
NOTE = b"(c) \3\0\0\0abc\0"
TAG = b"ID3\4\0\0\0\0\1\0" + bytes(128)


def sweep(seconds=4, rate=RATE):
    """A rising tone, in which no two moments are alike."""
    t = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * (200 * t + 40 * t * t)) / 3).astype(np.float32)


def encoded(form, samples=None, rate=RATE, **options):
    samples, content = sweep() if samples is None else samples, io.BytesIO()
    soundfile.write(content, samples, rate, format=form, **options)
    return content.getvalue()


def m4a(path, codec="aac", **options):
    with av.open(path, "w", "mp4", options) as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sweep()[None], "flt", "mono")
        frame.rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path.read_bytes()


def by_libsndfile(content):
    with soundfile.SoundFile(io.BytesIO(content)) as sound:
        return sound.read(dtype="float32")


def decoded(content, start=0, end=10**9):
    with decoding(Content(io.BytesIO(content), len(content), "a")) as sound:
        samples = np.concatenate(list(sound.iter_blocks(start, end, 2**19)))
        assert len(samples) == min(end, sound.n_frames) - start
    return samples.squeeze()


def with_size(form, change):
    content, (name, offset, layout) = bytearray(encoded(form)), SIZES[form]
    place = content.index(name) + offset
    struct.pack_into(layout, content, place, change(*struct.unpack_from(layout, content, place)))
    return bytes(content)


def without_length_frame(content):
    return content[content.index(content[:2], 100) :]


@pytest.mark.parametrize(
    ("form", "subtype"),
    [
        *(("WAV", own) for own in ("PCM_U8", "PCM_24", "FLOAT", "IMA_ADPCM")),
        *(("OGG", own) for own in ("VORBIS", "OPUS")),
        *((own, None) for own in (*SIZES, "FLAC", "MP3", "NIST")),
        ("CAF", "ALAC_16"),
    ],
)
def test_a_whole_file_gives_the_samples_that_stored_models_have_heard(form, subtype):
    content = encoded(form, sweep()[1:], subtype=subtype)
    np.testing.assert_array_equal(decoded(content), by_libsndfile(content))


@pytest.mark.parametrize("has_trailer", [False, True])
@pytest.mark.parametrize("form", SIZES)
def test_an_unfinished_or_stale_header_loses_no_sound_and_metadata_is_none(form, has_trailer):
    largest = 256 ** struct.calcsize(SIZES[form][2]) - 1
    for change in (lambda _: 0, lambda size: size - 50_000, lambda _: largest, lambda size: size):
        content = with_size(form, change) + TRAILERS[form] * has_trailer
        np.testing.assert_array_equal(decoded(content), by_libsndfile(encoded(form)))


@pytest.mark.parametrize("trailer", [TAG, bytes(5000), b"\r\n", NOTE, NOTE + bytes(99), NOTE + TAG])
def test_tags_and_padding_after_a_wav_are_no_sound(trailer):
    assert len(decoded(encoded("WAV") + trailer)) == 4 * RATE


@pytest.mark.parametrize("loud_part", [slice(RATE // 2), slice(RATE, None)])
def test_an_mp3_without_a_length_frame_is_read_to_its_end_and_no_further(loud_part):
    """The first frame's bit rate makes the file seem far shorter, or far longer."""
    samples = np.zeros(8 * RATE)
    samples[loud_part] = np.random.default_rng(0).normal(0, 0.2, len(samples))[loud_part]
    samples[-RATE:] += sweep(1)
    whole = encoded("MP3", samples, bitrate_mode="VARIABLE", compression_level=0.1)
    content = without_length_frame(whole)
    assert not 7 < soundfile.info(io.BytesIO(content)).duration < 9
    found = decoded(TAG + content)
    assert len(found) / RATE == pytest.approx(8, abs=0.15)
    # The encoder's delay is only known from the length frame.
    np.testing.assert_allclose(found[1105:][: len(samples)], by_libsndfile(whole), atol=1e-5)
    np.testing.assert_allclose(decoded(content, 7 * RATE), found[7 * RATE :], atol=1e-5)


@pytest.mark.parametrize("n_frames", [0, 40, 3000])
def test_an_mp3_with_a_wrong_length_frame_is_as_long_as_its_frames(n_frames):
    content = bytearray(encoded("MP3"))
    struct.pack_into(">I", content, content.index(b"Xing") + 8, n_frames)
    assert len(decoded(bytes(content))) / RATE == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(
    ("form", "subtype"),
    [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("WAV", None), ("FLAC", None)],
)
def test_joined_files_follow_each_other(form, subtype):
    first, second = (encoded(form, sweep(seconds), subtype=subtype) for seconds in (2, 3))
    files = [first + NOTE * (form == "WAV"), second, second]
    expected = np.concatenate(list(map(by_libsndfile, files)))
    content = (TAG if form == "MP3" else b"").join(files)
    np.testing.assert_array_equal(decoded(content), expected)
    np.testing.assert_allclose(
        decoded(content, RATE, 6 * RATE), expected[RATE : 6 * RATE], atol=1e-5
    )


@pytest.mark.parametrize("form", ["MP3", "OGG", "WAV"])
def test_joined_files_get_the_highest_rate_and_the_most_channels(form):
    stereo = np.column_stack([sweep(1, 2 * RATE)] * 2)
    found = decoded(encoded(form, sweep(2)) + encoded(form, stereo, 2 * RATE))
    expected = np.append(sweep(2, 2 * RATE), stereo[:, 0])
    assert found.shape == (len(expected), 2)
    assert np.corrcoef(found[:, 1], expected)[0, 1] > 0.97


@pytest.mark.parametrize("n_frames", [0, 5000])
def test_a_flac_that_declares_no_length_or_too_little_is_read_whole(n_frames):
    content, expected = bytearray(encoded("FLAC")), by_libsndfile(encoded("FLAC"))
    content[22:42] = n_frames.to_bytes(4) + bytes(16)
    np.testing.assert_array_equal(decoded(bytes(content)), expected)
    np.testing.assert_array_equal(decoded(bytes(content), 40_001, 50_000), expected[40_001:50_000])


@pytest.mark.parametrize("codec", ["aac", "alac"])
def test_an_m4a_and_its_parts_keep_their_times(codec, tmp_path):
    content = m4a(tmp_path / "a.m4a", codec)
    assert recordings.duration(str(tmp_path / "a.m4a")) == 4
    for start in (0, 500, 40_001):
        assert np.corrcoef(decoded(content, start), sweep()[start:])[0, 1] > 0.99


@pytest.mark.parametrize("form", [*SIZES, "FLAC", "MP3", "M4A"])
def test_a_file_that_was_cut_short_is_named_with_the_missing_seconds(form, tmp_path):
    path = tmp_path / f"a.{form.lower()}"
    content = m4a(path, movflags="faststart") if form == "M4A" else encoded(form)
    path.write_bytes(content[: len(content) * 3 // 5])
    with pytest.raises(
        InputError, match=rf"{path.name}: .*It has 2\.\d s, and 1\.\d s are missing"
    ):
        recordings.duration(str(path))


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_that_was_cut_short_is_named(subtype):
    content = encoded("OGG", sweep(12), subtype=subtype)
    for cut in (content[:-100], content[: content.rindex(b"OggS")]):
        for joined in (cut, content + cut, cut + content):
            with pytest.raises(InputError, match=r"^a: .*cut short"):
                decoded(joined)


def test_an_mp3_is_the_same_in_small_blocks():
    content = encoded("MP3")
    with decoding(Content(io.BytesIO(content), len(content), "a")) as sound:
        found = np.concatenate(list(sound.iter_blocks(0, sound.n_frames, 5000)))
    np.testing.assert_allclose(found[:, 0], by_libsndfile(content), atol=1e-5)


def test_an_ogg_that_has_lost_a_page_is_named():
    pages = encoded("OGG", np.random.default_rng(0).normal(0, 0.1, 8 * RATE)).split(b"OggS")
    with pytest.raises(InputError, match="a piece is missing"):
        decoded(b"OggS".join(pages[:5] + pages[6:]))


def test_damage_that_costs_time_is_named():
    mp3, ogg = encoded("MP3"), encoded("OGG", np.random.default_rng(0).normal(0, 0.1, 8 * RATE))
    for content, place, cause in (
        (mp3, 3000, "s are missing"),
        (ogg, ogg.index(b"OggS", len(ogg) // 2) + 300, "s are missing"),
        (ogg, len(ogg) - 1500, "last page is broken"),
    ):
        with pytest.raises(InputError, match=cause):
            decoded(content[:place] + bytes(1400) + content[place + 1400 :])


def test_a_file_that_was_written_anew_is_measured_anew(tmp_path):
    for seconds in (2, 3):
        (tmp_path / "a.ogg").write_bytes(encoded("OGG", sweep(seconds)))
        assert recordings.duration(str(tmp_path / "a.ogg")) == seconds


def test_bags_and_the_server_go_by_the_true_length(tmp_path):
    content = encoded("OGG", sweep(5)) + encoded("OGG", sweep(10))
    (tmp_path / "a.ogg").write_bytes(content)
    (tmp_path / "a.txt").write_text("12\t13\towl\n")
    data = read_dataset(tmp_path)
    assert data.ids == ["a.ogg#t=0,5", "a.ogg#t=5,10", "a.ogg#t=10,15"]
    assert [window.end for window in recordings.iter_windows(data.X[2], 5, 5)] == [15]
    assert recordings.measure_sound(content, "a") == (15, RATE)


@pytest.mark.parametrize("form", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_part_of_a_long_file_reads_little_of_it(form):
    class Counting(io.BytesIO):
        n_read = 0

        def read(self, size):
            self.n_read += len(found := super().read(size))
            return found

    rate = 16_000
    content = encoded(form, np.random.default_rng(0).normal(0, 0.1, 60 * rate), rate)
    for _ in range(2 if form in ("OGG", "MP3") else 1):
        with decoding(
            Content(stream := Counting(content), len(content), "a", False, form)
        ) as sound:
            assert len(next(sound.iter_blocks(rate, 2 * rate, rate))) == rate
    assert stream.n_read < len(content) / 2


def test_joined_flac_files_on_storage_are_named(strict_s3):
    strict_s3.put("a.flac", encoded("FLAC") * 2)
    with pytest.raises(InputError, match="2 joined FLAC files"):
        recordings.check_recording(strict_s3.uri("a.flac"))


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile b.wav\n", "#EXTM3U\n#EXTINF:4,\nb.wav\n#EXT-X-ENDLIST\n"]
)
def test_a_playlist_does_not_open_the_files_that_it_names(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.wav").write_bytes(encoded("WAV"))
    (tmp_path / "a.m4a").write_text(text)
    with pytest.raises(InputError, match=r"a\.m4a: this is no WAV"):
        recordings.check_recording("a.m4a")


def test_an_m4a_that_declares_too_many_packets_is_not_opened(tmp_path):
    content = bytearray(m4a(tmp_path / "a.m4a"))
    struct.pack_into(">II", content, content.index(b"stsz") + 8, 1, 20_000_000)
    with pytest.raises(LimitError, match="packets in a file of"):
        decoded(bytes(content))


def test_the_limits_count_all_joined_files():
    with pytest.raises(LimitError, match="seconds in a file of"):
        decoded(encoded("WAV", np.zeros(400), 1) * 2)
    with pytest.raises(LimitError, match="joined files"):
        decoded(encoded("WAV", np.zeros(2)) * 3001)
