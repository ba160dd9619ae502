"""The image task: CIFAR-10 from a folder, or scikit-learn's digits in its place."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_train import _pickles
from ds_train._cli.task import Batch, SampledTask

_TRAINING_FILES = [f"data_batch_{number}" for number in range(1, 6)]
_RECORD_BYTES = 1 + 3 * 32 * 32


class _Pickled:
    """It stands for an array or its dtype. numpy's own would build objects from any bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> Any:
        if hasattr(self, "state"):
            _, shape, dtype, is_by_column, data = self.state
        else:  # pickle's protocol 5
            data, dtype, shape, order = self.arguments
            is_by_column = order == "F"
        data = data.encode("latin1") if isinstance(data, str) else data
        values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
        return values.reshape(shape, order="F" if is_by_column else "C")


_IN_CIFAR = {
    **dict.fromkeys(("numpy.ndarray", "numpy.dtype"), _Pickled),
    **{
        f"numpy.{core}.{name}": _Pickled
        for core in ("core", "_core")
        for name in ("multiarray._reconstruct", "numeric._frombuffer")
    },
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
}


def read_cifar(folder: Path) -> tuple[Batch, Batch]:
    """Either published form, pickled or binary, in the folder or in one just below it."""
    tests = [
        p for pattern in ("test_batch*", "*/test_batch*") for p in sorted(folder.glob(pattern))
    ]
    test = next((path for path in tests if path.suffix in ("", ".bin")), None)
    if test is None:
        raise DsAccelError(f"{folder} holds no unpacked CIFAR-10: there is no test_batch in it")
    parts = [_read_batch(test.with_stem(name)) for name in _TRAINING_FILES]
    images, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    return (images, labels), _read_batch(test)


def _read_batch(path: Path) -> Batch:
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, _RECORD_BYTES)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            content = _pickles.load(path, _IN_CIFAR, encoding="latin1")
            content = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            pixels, labels = (
                value.array() if isinstance(value, _Pickled) else np.asarray(value)
                for value in (content["data"], content["labels"])
            )
        images = torch.tensor(pixels).reshape(len(labels), 3, 32, 32)
        if images.dtype != torch.uint8 or not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("pixels must be bytes, and labels from 0 to 9")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DsAccelError(f"{path} is not a CIFAR-10 batch: {error}") from None
    return images, torch.tensor(labels).long()


def read_digits() -> tuple[Batch, Batch]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise DsAccelError("the digits need scikit-learn; install it or give --data") from None
    digits = load_digits()
    images = torch.tensor(digits.images * 255 / 16).to(torch.uint8).unsqueeze(1)
    labels = torch.tensor(digits.target).long()
    held_out = torch.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class ImageTask(SampledTask):
    unit = "images"

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._training, self._held_out = read_cifar(options.data) if options.data else read_digits()
        name = f"CIFAR-10 in {options.data}" if options.data else "scikit-learn's digits"
        counts = len(self._training[1]), len(self._held_out[1])
        self.description = f"{name}, {counts[0]:,} images and {counts[1]:,} held out"

    def model(self) -> nn.Module:
        _, channels, side, _ = self._training[0].shape
        layers, width = [_convolution(channels, 32)], 32
        while side > 2:
            layers += [_convolution(width, min(2 * width, 256)), nn.MaxPool2d(2)]
            width, side = min(2 * width, 256), side // 2
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * side * side, 10))

    def draw(self, size: int, generator: torch.Generator) -> Batch:
        images, labels = self._training
        rows = torch.randint(len(labels), (size,), generator=generator)
        return _scaled(images[rows]), labels[rows]

    def held_out_examples(self) -> Batch:
        return _scaled(self._held_out[0]), self._held_out[1]


def _scaled(images: Tensor) -> Tensor:
    return images / 127.5 - 1
