"""The image task: CIFAR-10 from a folder, or scikit-learn's digits in its place."""

from __future__ import annotations

import argparse
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_train._cli.task import Batch, SampledTask

_TRAINING_FILES = [f"data_batch_{number}" for number in range(1, 6)]
_RECORD_BYTES = 1 + 3 * 32 * 32


class _ArraysOnly(pickle.Unpickler):
    """A pickle can run any code. CIFAR's need only what rebuilds an array."""

    def find_class(self, module: str, name: str) -> Any:
        rebuilds_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if module.split(".")[0] == "numpy" and rebuilds_array:
            return super().find_class(module.replace("numpy.core", _NUMPY_CORE), name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


_NUMPY_CORE = "numpy._core" if hasattr(np, "_core") else "numpy.core"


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
            with path.open("rb") as file:
                content = _ArraysOnly(file, encoding="latin1").load()
            content = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            pixels, labels = np.asarray(content["data"]), np.asarray(content["labels"])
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

    def held_out(self) -> Batch:
        return _scaled(self._held_out[0]), self._held_out[1]


def _scaled(images: Tensor) -> Tensor:
    return images / 127.5 - 1
