"""Generate sound without any target: noise of many colours, with gusts, drops, thumps and hums.

A model that has only heard calls gives one of them to any other sound. Trained on these too, as
recordings without labels, it stays silent in bad weather. Times are counted in windows and pitches
in the model's band, so the same recipe serves bats and elephants.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft, rfftfreq

from raymiml.data.kinds.recordings import Window

N_BACKGROUNDS = 128
# Short ones cost the labels least. With several lengths, a length says nothing of the labels.
_MAX_WINDOWS = 4
# Of the band's upper end: where a spectrum begins to slope, and the range of a hum's pitch.
_CORNER, _HUM_PITCHES = 1 / 400, (1 / 600, 1 / 30)
_MAX_HARMONICS = 30
# A longer window repeats so many samples.
_MAX_SAMPLES = 2**18


class Background(NamedTuple):
    """A generated recording. Its seed decides what it holds."""

    seed: int

    def windows(self, seconds: float, rate: int, high: float) -> list[Window]:
        """Generate its windows, for a model that hears up to `high` Hz."""
        n_windows, size = 1 + self.seed % _MAX_WINDOWS, max(16, round(seconds * rate))
        sound = _generate(self.seed, n_windows, min(size, _MAX_SAMPLES), rate, high)
        return [
            Window(n * seconds, (n + 1) * seconds, np.resize(own, (size, 1)), rate)
            for n, own in enumerate(np.split(sound, n_windows))
        ]


def _generate(number: int, n_windows: int, size: int, rate: int, high: float) -> np.ndarray:
    n_samples = n_windows * size
    times = np.arange(next_fast_len(n_samples, real=True), dtype=np.float32) / size
    scene = _Scene(np.random.default_rng([25, number]), times, rate, high)
    layers = scene.gusts, scene.drops, scene.drips, scene.thumps, scene.hum
    sound = scene.noise()
    for layer, chance in zip(layers, (0.5, 0.4, 0.25, 0.25, 0.3), strict=True):
        if scene.rng.random() < chance:
            sound += _unit(layer()) * 10 ** scene.rng.uniform(-0.7, 1)
    return (0.05 * _unit(sound)[:n_samples]).astype(np.float32)


class _Scene(NamedTuple):
    """Makes the layers of one background. times: each sample's, in windows."""

    rng: np.random.Generator
    times: np.ndarray
    rate: int
    high: float

    def noise(self) -> np.ndarray:
        return self._coloured(self._white())

    def gusts(self) -> np.ndarray:
        """Wind, waves or traffic: noise that swells and fades."""
        swell = self._wandering(self._log_uniform(0.3, 12)) * self.rng.uniform(0.2, 1.2)
        return np.asarray(self.noise() * np.exp(swell))

    def drops(self) -> np.ndarray:
        """Rain or fire: many short taps, of a few timbres."""
        density, decay = self._log_uniform(1, 200), self._log_uniform(1e-4, 4e-3)
        return np.asarray(sum(self._bursts(density / 3, decay, 9) for _ in range(3)))

    def drips(self) -> np.ndarray:
        """Water on leaves or on the recorder: taps that ring for a moment, at many pitches."""
        sound, size = np.zeros_like(self.times), len(self.times)
        ring = self.times[self.times < 0.03]
        lowest, decay = self.high * self._log_uniform(0.02, 0.3), self._log_uniform(5e-4, 4e-3)
        for start in self.rng.integers(size, size=self._count(self._log_uniform(10, 400))):
            pitch = self._log_uniform(lowest, min(10 * lowest, self.high))
            tone = np.sin(2 * np.pi * pitch / self.rate * np.arange(len(ring)))
            drip = tone / np.exp(ring / decay)
            sound[start : start + len(ring)] += self.rng.lognormal(0, 0.8) * drip[: size - start]
        return sound

    def thumps(self) -> np.ndarray:
        """Thunder, steps or a knock on the microphone."""
        return self._bursts(self._log_uniform(0.3, 3), self._log_uniform(0.005, 0.3), 5)

    def hum(self) -> np.ndarray:
        """An engine or the mains: the harmonics of a pitch that hardly moves."""
        pitch = self.high * self._log_uniform(*_HUM_PITCHES)
        drift = np.exp(self._wandering(1) * self._log_uniform(0.001, 0.05))
        phase = (2 * np.pi * (np.cumsum(pitch * drift / self.rate) % 1)).astype(np.float32)
        orders = np.arange(1, 1 + self.rng.integers(3, _MAX_HARMONICS))
        levels = orders ** -self.rng.uniform(0, 1.5) * self.rng.lognormal(0, 0.7, len(orders))
        return np.asarray(sum(a * np.sin(n * phase) for n, a in enumerate(levels.tolist(), 1)))

    def _bursts(self, per_window: float, decay: float, resonance: float) -> np.ndarray:
        """Make noise that starts at random times and dies away."""
        size, n_bursts, onsets = len(self.times), self._count(per_window), 0 * self.times
        onsets[self.rng.integers(size, size=n_bursts)] = self.rng.lognormal(0, 1, n_bursts)
        envelope = irfft(rfft(onsets) * rfft(np.exp(-self.times / decay)), size)
        return self._coloured(envelope * self._white(), resonance)

    def _coloured(self, sound: np.ndarray, resonance: float = 5) -> np.ndarray:
        """Filter a sound with a random slope, and bumps of up to about `resonance` decibels."""
        octaves = np.log2(1 + rfftfreq(len(sound), 1 / self.rate) / (_CORNER * self.high))
        knots = np.sort(self.rng.uniform(0, octaves[-1], self.rng.integers(3, 20)))
        bumps = self.rng.normal(0, self.rng.uniform(0, 2 * resonance), len(knots))
        decibels = self.rng.uniform(-8, 1.5) * octaves + np.interp(octaves, knots, bumps)
        if self.rng.random() < 0.2:
            # A struck sheet or pipe rings at a few sharp pitches.
            width = self._log_uniform(0.003, 0.1)
            for pitch in self.rng.uniform(2.5, 6.5, self.rng.integers(1, 6)):
                decibels += self.rng.uniform(10, 35) / (1 + ((octaves - pitch) / width) ** 2)
        return _unit(irfft(rfft(sound) * 10 ** (decibels.astype(np.float32) / 20), len(sound)))

    def _wandering(self, turns_per_window: float) -> np.ndarray:
        """Draw a random curve with a deviation of about 1."""
        places = self.times * turns_per_window + self.rng.random()
        knots = np.arange(int(places[-1]) + 2)
        return np.asarray(np.interp(places, knots, self.rng.normal(size=len(knots))))

    def _white(self) -> np.ndarray:
        return self.rng.standard_normal(len(self.times), np.float32)

    def _count(self, per_window: float) -> int:
        return int(1 + self.rng.poisson(per_window * self.times[-1]))

    def _log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))


def _unit(sound: np.ndarray) -> np.ndarray:
    return np.asarray(sound / (sound.std() or 1))
