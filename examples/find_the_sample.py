"""Four ways in which one file kills a run, and how `Guard` and `scan` name that file.

    python examples/find_the_sample.py

Each case writes real files to a temporary directory, trains with shuffling and workers until the
bad file strikes, prints the diagnosis, and then scans the dataset as one would before training.
"""

import contextlib
import logging
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from trainhealth import Guard, scan

FILES = 32
WINDOW = 40  # audio samples in a frame
SEGMENT = 400  # audio samples in a training segment


def write_wav(path, length, rng):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(rng.integers(-8000, 8000, length, dtype="<i2").tobytes())


def read_wav(path):
    with wave.open(str(path)) as file:
        return torch.tensor(
            np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        ).float()


def pad_and_sort(samples):
    """Longest first, so a sample's row in the batch says nothing about its index."""
    features, lengths = zip(*sorted(samples, key=lambda sample: -sample[1]), strict=True)
    return pad_sequence(features, batch_first=True), torch.tensor(lengths)


class Files(Dataset):
    def __init__(self, files, read):
        self.files, self.read = files, read

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.read(self.files[index])


# 1. A WAV file without audio gives one frame, and one frame has no standard deviation.


def read_frames(path):
    audio = nn.functional.pad(read_wav(path), (WINDOW // 2, WINDOW // 2))
    frames = audio.unfold(0, WINDOW, WINDOW)
    return frames, len(frames)


class NormalisePerFeature(nn.Module):
    def forward(self, features, lengths):
        std = torch.stack([x[:n].std(dim=0) for x, n in zip(features, lengths, strict=True)])
        return features / (std[:, None] + 1e-3)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalise = NormalisePerFeature()
        self.encoder = nn.Sequential(nn.Conv1d(WINDOW, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.1))

    def forward(self, features, lengths):
        return self.encoder(self.normalise(features, lengths).mT).square().mean()


def empty_wavs(root, rng):
    files = [root / f"u{i:02}.wav" for i in range(FILES)]
    for i, path in enumerate(files):
        write_wav(path, 0 if i in (5, 17) else rng.integers(400, 900), rng)
    return Files(files, read_frames), pad_and_sort, Recogniser()


# 2. A clip shorter than the segment is padded with silence, whose logarithm is -Inf.


def read_segment(path):
    audio = read_wav(path)
    start = torch.randint(max(1, len(audio) - SEGMENT), ())
    segment = audio[start : start + SEGMENT]
    return (nn.functional.pad(segment, (0, SEGMENT - len(segment))),)


class LogEnergy(nn.Module):
    def forward(self, audio):
        return audio.unflatten(1, (-1, WINDOW)).square().mean(dim=2).log()


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = LogEnergy()
        self.decoder = nn.Linear(SEGMENT // WINDOW, SEGMENT)

    def forward(self, audio):
        return nn.functional.l1_loss(self.decoder(self.energy(audio)), audio)


def short_clip(root, rng):
    files = [root / f"clip{i:02}.wav" for i in range(FILES)]
    for i, path in enumerate(files):
        write_wav(path, 250 if i == 21 else rng.integers(600, 1200), rng)
    return Files(files, read_segment), None, Vocoder()


# 3. A stated length is wrong, which the model notices only if that sample is its batch's longest.


def read_features(path):
    with np.load(path) as saved:
        return torch.from_numpy(saved["features"]), int(saved["length"])


class MaskedMean(nn.Module):
    def forward(self, features, lengths):
        assert features.shape[1] == lengths.max(), "the lengths do not match the features"
        return features.sum(dim=1) / lengths[:, None]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = MaskedMean()
        self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, features, lengths):
        return self.head(self.pool(features, lengths)).square().mean()


def wrong_length(root, rng):
    files = [root / f"features{i:02}.npz" for i in range(FILES)]
    for i, path in enumerate(files):
        frames = 49 if i == 9 else 20 + i
        features = rng.standard_normal((frames, 4), dtype=np.float32)
        np.savez(path, features=features, length=frames - 3 * (i == 9))
    return Files(files, read_features), pad_and_sort, Classifier()


# 4. A folder of video frames is empty, so picking a frame raises in a worker.


def read_random_frame(folder):
    frames = sorted(folder.iterdir())
    with Image.open(frames[np.random.randint(len(frames))]) as image:
        return (torch.tensor(np.array(image)).float().flatten() / 255,)


class Autoencoder(nn.Linear):
    def forward(self, frames):
        return nn.functional.mse_loss(super().forward(frames), frames)


def empty_folder(root, rng):
    folders = [root / f"video{i:02}" for i in range(FILES)]
    for i, folder in enumerate(folders):
        folder.mkdir()
        for frame in range(0 if i == 13 else 3):
            pixels = rng.integers(0, 256, (4, 4), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{frame}.png")
    return Files(folders, read_random_frame), None, Autoencoder(16, 16)


CASES = [empty_wavs, short_clip, wrong_length, empty_folder]


def set_up(case, root, seed=0):
    torch.manual_seed(seed)
    dataset, collate, model = case(root, np.random.default_rng(0))
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2, collate_fn=collate)
    return loader, model, lambda batch: model(*batch)


def train(guard, optimizer, loader):
    """Until the end of the first epoch in which something was found."""
    while not guard.findings:
        for batch in guard.track(loader, describe=lambda i: loader.dataset.files[i]):
            guard.loss(batch).backward()
            guard.step()
            optimizer.zero_grad()


def main():
    logging.getLogger("trainhealth").setLevel(logging.ERROR)  # the findings are printed below
    for case in CASES:
        print(f"\n=== {case.__name__.replace('_', ' ')} ===")
        with tempfile.TemporaryDirectory() as root:
            loader, model, loss_fn = set_up(case, Path(root))
            optimizer = torch.optim.Adam(model.parameters())
            guard = Guard(model, optimizer, loss_fn)
            # Left alone, these would end the run, with the diagnosis under their traceback.
            with contextlib.suppress(AssertionError, ValueError):
                train(guard, optimizer, loader)
            print("While training:", *guard.findings, sep="\n")

            describe = loader.dataset.files.__getitem__
            findings = scan(loader, loss_fn, model=model, describe=describe)
            print("\nBy a scan:", *findings, sep="\n")


if __name__ == "__main__":
    main()
