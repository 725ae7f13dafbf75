"""Generated recordings and texts, and encoders for them that need no download."""

import numpy as np
import soundfile

from raymiml import LabeledData, Texts

PITCHES = {"owl": 400, "wren": 3000}
# A small backbone with random weights, which is enough for pure tones.
SOUND = {"encoder": "test_resnet", "pretrained": False}
SET_SOUND = [word for key, value in SOUND.items() for word in ("--set", f"model.{key}={value}")]
WORDS = {"owl": "An owl hoots.", "wren": "Some wren sings!"}
FILLERS = ("The rain falls.", "A car passes.", "Is the wind up?", "The night falls.")


def sound(calls, seconds=2, rate=8000, seed=0):
    """Noise with a tone of 0.3 s for each (label, start)."""
    samples = np.random.default_rng(seed).normal(size=int(seconds * rate)) / 100
    for label, start in calls:
        tone = np.sin(2 * np.pi * PITCHES[label] * np.arange(int(0.3 * rate)) / rate) / 4
        samples[int(start * rate) :][: len(tone)] += tone
    return samples


def write_recordings(folder, n_recordings=40):
    """Write clips and the list of their labels, and return the list."""
    rng, lines = np.random.default_rng(0), ["file,species"]
    folder.mkdir(exist_ok=True)
    for number in range(n_recordings):
        labels = [label for bit, label in enumerate(PITCHES) if number >> bit & 1]
        samples = sound([(label, rng.uniform(0, 1.7)) for label in labels], seed=number)
        soundfile.write(folder / f"clip{number}.wav", samples, 8000)
        lines.append(f"clip{number}.wav,{';'.join(labels)}")
    (folder / "species.csv").write_text("\n".join(lines))
    return folder / "species.csv"


def texts(n_texts=60):
    rng, found, lists = np.random.default_rng(0), [], []
    for number in range(n_texts):
        lists.append([label for bit, label in enumerate(WORDS) if number >> bit & 1])
        sentences = [*rng.choice(FILLERS, 2), *(WORDS[label] for label in lists[-1])]
        found.append(" ".join(rng.permutation(sentences)))
    return LabeledData(Texts(found), lists)


def write_text_encoder(folder):
    """Save a tiny BERT with random weights, and a tokenizer that knows the words above."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = {w.strip(".!?").lower() for s in (*WORDS.values(), *FILLERS) for w in s.split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    BertTokenizer(numbers, do_lower_case=True).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(
            BertConfig(vocab_size=len(vocabulary), intermediate_size=16, **sizes)
        ).save_pretrained(folder)
    return folder


def spectrogram(samples, rate, band):
    from raymiml.encoders.spectrograms import SpectrogramNetwork, log_spectrograms

    return log_spectrograms(**SpectrogramNetwork.prepare([samples], rate), band=band)[0]
