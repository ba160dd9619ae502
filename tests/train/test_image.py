import json
import pickle

import numpy as np
import pytest
import torch

from ds_accel import DsAccelError
from ds_train._cli.image import read_cifar
from support.processes import run_cli
from support.ranks import run_program

NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3072), np.uint8)
LABELS = [3, 1, 4, 9]


def write_cifar(folder, binary):
    folder.mkdir(exist_ok=True)
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        if binary:
            np.column_stack([np.uint8(LABELS), pixels]).tofile(folder / f"{name}.bin")
        else:
            (folder / name).write_bytes(
                pickle.dumps({b"data": pixels, b"labels": LABELS}, 2 + NAMES.index(name) % 4)
            )


@pytest.mark.parametrize("binary", [False, True])
def test_both_published_forms_are_read(tmp_path, binary):
    write_cifar(tmp_path / "cifar-10-batches", binary)
    (images, labels), (held_out, _) = read_cifar(tmp_path)
    assert labels.tolist() == LABELS * 5
    assert torch.equal(torch.cat([images, held_out]), torch.tensor(PIXELS).view(24, 3, 32, 32))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "data_batch_3"),
        (pickle.dumps(print), "asks to run builtins"),
        (b"cnumpy.f2py.__main__\ndtype\n.", "asks to run numpy.f2py"),
        (pickle.dumps({"data": np.array([None]), "labels": [1]}), "not a CIFAR-10 batch"),
    ],
)
def test_a_bad_batch_is_named(tmp_path, content, message):
    with pytest.raises(DsAccelError, match="no test_batch"):
        read_cifar(tmp_path)
    write_cifar(tmp_path, binary=False)
    (tmp_path / "data_batch_3").write_bytes(content)
    with pytest.raises(DsAccelError, match=message):
        read_cifar(tmp_path)


def test_training_on_a_cifar_folder(tmp_path):
    write_cifar(tmp_path, binary=True)
    arguments = ["--task", "image", "--steps", 2, "--batch-size", 4, "--data", tmp_path]
    assert (
        "20 images and 4 held out"
        in run_program(1, "ds-accel", "train", "--device", "cpu", *arguments).stdout
    )


@pytest.mark.soak
@pytest.mark.parametrize("stage", range(4))
def test_digits_reach_97_percent_at_every_stage_in_bf16(stage):
    arguments = f"train --task image --device cpu --ranks 2 --dtype bf16 --json --stage {stage}"
    report = json.loads(run_cli(*arguments.split(), "--steps", 150).stdout)
    assert report["setup"] == f"stage {stage}, bf16, 2 ranks on ds_shm"
    assert report["held_out_accuracy"] >= 0.97
