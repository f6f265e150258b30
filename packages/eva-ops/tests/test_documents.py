"""The table of documents, from each backend and by its definition."""

import itertools
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common._runtime.backends import load_backend

RUNS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), max_size=6)


def find(backend, device, shape, *arguments):
    bounds = torch.empty(*shape, 3, dtype=torch.int32, device=device)
    blocks = {"_IDS_BLOCK": 32, "_OFFSETS_BLOCK": 32}
    with mock.patch.multiple("eva_ops._kernels.documents", **blocks):
        load_backend("eva_ops", backend, bounds).find_documents(bounds, *arguments)
    return bounds.tolist()


@given(runs=RUNS, sharded=st.booleans(), dtype=st.sampled_from([torch.int64, torch.uint8]))
def test_from_ids(backend, device, runs, sharded, dtype):
    row = [1, *(i for i, length in runs for _ in range(length))]
    rows, expected = [row, row[::-1]], [[], []]
    for ids, entries in zip(rows, expected, strict=True):
        for i, run in itertools.groupby(ids):
            start, stop = len(entries), len(entries) + len(list(run))
            end = stop + (sharded and stop == len(ids))
            entries += [[start, end, 0 if i else -1]] * (stop - start)
    doc_ids = torch.tensor(rows, dtype=dtype, device=device).T.contiguous().T
    assert find(backend, device, doc_ids.shape, doc_ids, None, sharded) == expected


@given(runs=RUNS, spare=st.integers(1, 40))
def test_from_offsets(backend, device, runs, spare):
    offsets = [0, *itertools.accumulate(length for _, length in runs)]
    length = offsets[-1] + spare
    expected = [[a, b, a] for a, b in itertools.pairwise(offsets) for _ in range(a, b)]
    expected += [[offsets[-1], length, -1]] * spare
    cu_seqlens = torch.tensor(offsets, device=device)
    assert find(backend, device, (1, length), None, cu_seqlens, False) == [expected]
