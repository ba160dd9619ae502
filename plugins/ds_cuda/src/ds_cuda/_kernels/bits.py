import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen


@triton.jit
def packbits(
    values: tl.tensor, bits: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr, BYTES: tl.constexpr
) -> None:
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    place = tl.arange(0, 8)[None, :]
    at = byte[:, None] * 8 + place
    is_set = (widen(tl.load(values + at, at < count, 0), DTYPE) >= 0) & (at < count)
    packed = tl.sum(is_set.to(tl.int32) << (7 - place), axis=1)
    tl.store(bits + byte, packed.to(tl.uint8), byte * 8 < count)


@triton.jit
def unpackbits(
    values: tl.tensor, bits: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr, BYTES: tl.constexpr
) -> None:
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    place = tl.arange(0, 8)[None, :]
    at = byte[:, None] * 8 + place
    packed = tl.load(bits + byte, byte * 8 < count, 0).to(tl.int32)
    signs = tl.where(((packed[:, None] >> (7 - place)) & 1) != 0, 1.0, -1.0)
    tl.store(values + at, narrow(signs, DTYPE), at < count)
