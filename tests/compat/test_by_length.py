import numpy as np
import pytest

from jaxbatch.compat import BySequenceLengthSampler

LENGTHS = np.arange(40) * 7 % 13
SEQUENCES = [np.full((n, 2), i) for i, n in enumerate(LENGTHS)]


def test_boundaries_include_the_lower_end():
    sampler = BySequenceLengthSampler(SEQUENCES, [3, 8])
    assert [sampler.element_to_bucket_id(None, n) for n in (0, 2, 3, 7, 8, 99)] == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]
    assert sampler.buckets_min.tolist() == [-(2**31), 3, 8]
    assert sampler.buckets_max.tolist() == [3, 8, 2**31 - 1]
    assert sampler.ind_n_len == list(enumerate(LENGTHS))
    assert (len(sampler), list(sampler)) == (0, [])


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_pass_has_batches_from_one_bucket_each(drop_last):
    sampler = BySequenceLengthSampler(SEQUENCES, [3, 8], 4, drop_last)
    np.random.seed(0)
    first, second = list(sampler), list(sampler)
    np.random.seed(0)
    assert list(sampler) == first != second
    bucket = np.digitize(LENGTHS, [3, 8])
    assert all(len(set(bucket[batch])) == 1 for batch in first)
    kept = np.bincount(bucket) // 4 * 4 if drop_last else np.bincount(bucket)
    assert np.bincount(bucket[np.unique(np.concatenate(first))]).tolist() == kept.tolist()
    assert len(sampler) == len(first) == np.ceil(kept / 4).sum()


def test_serves_pytorchs_data_loader():
    torch = pytest.importorskip("torch")
    tensors = list(map(torch.tensor, SEQUENCES))
    sampler = BySequenceLengthSampler(tensors, [3, 8], 4, drop_last=False)
    loader = torch.utils.data.DataLoader(tensors, batch_sampler=sampler, collate_fn=torch.cat)
    assert len(loader) == len(sampler)
    assert sum(map(len, loader)) == LENGTHS.sum()


def test_pairs_are_not_mistaken_for_sequences_of_two():
    with pytest.raises(TypeError, match=r"data_source\[\d+\].*sequence"):
        BySequenceLengthSampler([(x, 0) for x in SEQUENCES], [3])
