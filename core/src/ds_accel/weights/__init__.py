"""Reading a model's stored weights a piece at a time. This needs the package safetensors."""

from ds_accel.weights._conversion import convert
from ds_accel.weights._files import INDEX, WEIGHTS, WeightFiles
from ds_accel.weights._source import DTYPE_NAMES, Source, read_metadata

__all__ = ["DTYPE_NAMES", "INDEX", "WEIGHTS", "Source", "WeightFiles", "convert", "read_metadata"]
