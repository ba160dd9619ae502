"""The overlap checks, against the sets of bytes that the tensors really take."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_accel import tensors

MEMORY = torch.zeros(256, dtype=torch.int32)
VIEWS = st.builds(
    lambda dtype, steps, offset: MEMORY.view(dtype).as_strided(*zip(*steps, strict=True), offset),
    st.sampled_from([torch.uint8, torch.float16, torch.float32]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=2),
    st.integers(0, 20),
)


def bytes_of(view):
    places = itertools.product(*map(range, view.shape))
    size = view.element_size()
    offsets = (sum(i * s for i, s in zip(place, view.stride(), strict=True)) for place in places)
    return [(view.storage_offset() + at) * size + byte for at in offsets for byte in range(size)]


@settings(max_examples=300)
@given(st.lists(VIEWS, min_size=2, max_size=4), st.integers(0, 4))
def test_an_overlap_is_found_exactly_when_there_is_one(views, written):
    named = [(view, f"<{index}>") for index, view in enumerate(views)]
    clashes = {
        frozenset((f"<{i}>", f"<{j}>"))
        for i, j in itertools.combinations(range(len(views)), 2)
        if i < written and set(bytes_of(views[i])) & set(bytes_of(views[j]))
    }
    try:
        tensors.check_disjoint(named[:written], named[written:])
    except ValueError as error:
        assert frozenset(str(error).split()[0:3:2]) in clashes
    else:
        assert not clashes


@settings(max_examples=200)
@given(VIEWS)
def test_no_tensor_that_overlaps_itself_is_writable(view):
    if len(set(taken := bytes_of(view))) < len(taken):
        with pytest.raises(ValueError, match="share memory"):
            tensors.check_writable(view, "it")
    elif taken:
        assert tensors.is_dense(view) == (max(taken) - min(taken) + 1 == len(taken))


def test_interleaved_views_cost_work_in_proportion_to_their_number():
    def operations(count):
        columns = [(column, "a column") for column in torch.zeros(4, count).unbind(1)]
        with torch.profiler.profile() as profile:
            tensors.check_disjoint(columns)
        return len(profile.events())

    assert operations(200) < 11 * operations(20)
