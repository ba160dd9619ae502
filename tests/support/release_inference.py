"""What release 0.1.0 put in the pickles of an accelerated model and of its cache.

Run under that release, `python -m support.release_inference FILE` writes the fixture again. The
model's own modules are stored by name, so that the fixture does not depend on transformers.
"""

import pickle
import sys

import torch

import ds_infer
from support.language_models import gpt2, words

PROMPT = words(1, 5)


def write(file):
    model = ds_infer.accelerate(gpt2(layers=1))
    names = {id(module): name for name, module in model.named_modules()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return names.get(id(value))

    additions = {
        name: {k: v for k, v in vars(module).items() if type(v).__module__.startswith("ds_infer")}
        for name, module in model.named_modules()
    }
    with torch.no_grad():
        layers = model(PROMPT[:, :-1]).cache.layers
    for buffer in layers[0].buffers:
        buffer[:, :, 4:] = 0  # it was never written
    Pickler(file).dump((additions, layers))


def read(file):
    """The accelerated model, and the layers of its cache for all but the prompt's last token."""
    model = gpt2(layers=1)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return model.get_submodule(name)

    additions, layers = Unpickler(file).load()
    for name, attributes in additions.items():
        vars(model.get_submodule(name)).update(attributes)
    return model, layers


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as fixture:
        write(fixture)
