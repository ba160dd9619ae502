"""Reading and writing a model's weights a piece at a time. This needs the package safetensors."""

from ds_accel.weights._conversion import convert
from ds_accel.weights._files import BASE_FORMAT, INDEX, WEIGHTS, WeightFiles
from ds_accel.weights._matching import match
from ds_accel.weights._rounding import dither, dithered
from ds_accel.weights._source import DTYPE_NAMES, Source, read_metadata
from ds_accel.weights._writing import bytes_of, header, write_order

__all__ = [
    "BASE_FORMAT",
    "DTYPE_NAMES",
    "INDEX",
    "WEIGHTS",
    "Source",
    "WeightFiles",
    "bytes_of",
    "convert",
    "dither",
    "dithered",
    "header",
    "match",
    "read_metadata",
    "write_order",
]
