"""Sounds without birds, made in other ways than the backgrounds that training generates."""

from collections.abc import Callable

import numpy as np
from scipy.signal import butter, fftconvolve, lfilter, sawtooth, sosfilt

RATE = 44_100
Rng = np.random.Generator


def _filtered(sound: np.ndarray, low: float, high: float, order: int = 2) -> np.ndarray:
    own = sosfilt(butter(order, (low, high), "bandpass", fs=RATE, output="sos"), sound)
    return np.asarray(own / own.std())


def _scattered(times: np.ndarray, rng: Rng, per_second: float, make: Callable) -> np.ndarray:
    sound = np.zeros(len(times))
    for start in rng.integers(len(times), size=1 + int(per_second * times[-1])):
        own = make()[: len(times) - start]
        sound[start : start + len(own)] += own * rng.lognormal(0, 0.6)
    return np.asarray(sound / sound.std())


def _ring(pitch: float, seconds: float, rise: float = 0) -> np.ndarray:
    t = np.arange(int(5 * seconds * RATE)) / RATE
    return np.asarray(
        np.sin(2 * np.pi * pitch * t * (1 + rise * t / seconds)) / np.exp(t / seconds)
    )


def rain_on_a_roof(t: np.ndarray, rng: Rng) -> np.ndarray:
    pings = _scattered(t, rng, rng.uniform(20, 300), lambda: _ring(rng.uniform(800, 9000), 0.002))
    return pings + _filtered(rng.normal(size=len(t)), 400, 12_000, 1) * rng.uniform(0.3, 2)


def stream(t: np.ndarray, rng: Rng) -> np.ndarray:
    def bubble() -> np.ndarray:
        pitch = 400 * 8 ** rng.random()
        return _ring(pitch, 8 / pitch, 0.03)

    return _scattered(t, rng, rng.uniform(100, 600), bubble)


def surf(t: np.ndarray, rng: Rng) -> np.ndarray:
    wave = (1 + sawtooth(2 * np.pi * (t / rng.uniform(4, 9) + rng.random()), 0.25)) / 2
    low, high = (_filtered(rng.normal(size=len(t)), *band) for band in ((40, 600), (900, 9000)))
    return np.asarray(low * (0.3 + wave) + high * wave**3)


def whistling_wind(t: np.ndarray, rng: Rng) -> np.ndarray:
    pitch, noise = rng.uniform(300, 1200), rng.normal(size=len(t))
    swell = 1 + np.sin(2 * np.pi * (t * rng.uniform(0.1, 0.5) + rng.random()))
    return np.asarray(swell * _filtered(noise, pitch, 1.08 * pitch) + _filtered(noise, 20, 300, 1))


def helicopter(t: np.ndarray, rng: Rng) -> np.ndarray:
    blades = np.exp(-rng.uniform(3, 9) * (t * rng.uniform(9, 25) % 1))
    whine = 0.03 * np.sin(2 * np.pi * rng.uniform(2000, 6000) * t)
    return np.asarray(blades * _filtered(rng.normal(size=len(t)), 40, 1500, 1) + whine)


def chainsaw(t: np.ndarray, rng: Rng) -> np.ndarray:
    pitch = rng.uniform(90, 180) * (1 + 0.3 * np.tanh(3 * np.sin(t * rng.uniform(1, 3))))
    return _filtered(sawtooth(2 * np.pi * np.cumsum(pitch) / RATE), 150, 5000, 1)


def voices(t: np.ndarray, rng: Rng) -> np.ndarray:
    def syllable() -> np.ndarray:
        size = int(rng.uniform(0.1, 0.3) * RATE)
        pitch = np.linspace(rng.uniform(100, 230), rng.uniform(100, 230), size)
        sound = sawtooth(2 * np.pi * np.cumsum(pitch) / RATE)
        for formant in rng.uniform((300, 900, 2200), (800, 2000, 3200)):
            sound = lfilter([1], [1, -1.98 * np.cos(2 * np.pi * formant / RATE), 0.98], sound)
        return np.asarray(sound / sound.std() * np.hanning(size))

    return _scattered(t, rng, 4, syllable)


def bells(t: np.ndarray, rng: Rng) -> np.ndarray:
    pitch = rng.uniform(200, 700)
    bell = sum(_ring(pitch * ratio, 0.4) / ratio for ratio in (1, 2.01, 2.4, 3, 4.2, 5.4))
    return _scattered(t, rng, 1, lambda: bell)


def clock(t: np.ndarray, rng: Rng) -> np.ndarray:
    ticks = np.arange(len(t)) % int(RATE * rng.uniform(0.25, 1)) == 1000
    tick = sum(_ring(pitch, 0.004) for pitch in rng.uniform(500, 6000, 6))
    return np.asarray(30 * fftconvolve(ticks, tick)[: len(t)] / 6)


def siren(t: np.ndarray, rng: Rng) -> np.ndarray:
    pitch = rng.uniform(600, 1000) * (1 + 0.35 * np.sin(2 * np.pi * t * rng.uniform(0.2, 2)))
    return _filtered(np.tanh(2 * np.sin(2 * np.pi * np.cumsum(pitch) / RATE)), 300, 3000)


KINDS = (
    *(rain_on_a_roof, stream, surf, whistling_wind, helicopter),
    *(chainsaw, voices, bells, clock, siren),
)


def foreign_sound(kind: Callable[..., np.ndarray], seconds: float, rng: Rng) -> np.ndarray:
    """Make one of `KINDS`, 10 to 35 dB above a faint hiss."""
    times = np.arange(round(seconds * RATE)) / RATE
    sound, hiss = kind(times, rng), _filtered(rng.normal(size=len(times)), 30, 3000, 1)
    sound = sound / sound.std() + hiss * 10 ** -rng.uniform(0.5, 1.75)
    return np.asarray(0.5 * sound / abs(sound).max())
