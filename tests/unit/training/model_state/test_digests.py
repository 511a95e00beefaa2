import torch

from elasticjob.training.model_state import digests


def test_checksums_tell_apart_constants_equally_sparse_masks_and_roundings_that_cancel():
    chance = torch.Generator().manual_seed(0)
    masks = [(torch.randperm(1 << 14, generator=chance) < 1000).float() for _ in range(200)]
    rounded = torch.ones(1 << 14)
    rounded.view(torch.int32)[[7, 7000]] += torch.tensor([1, -1], dtype=torch.int32)
    tensors = [*masks, rounded, torch.ones(1 << 14), torch.zeros(1 << 14)]
    assert len({digests.checksum([tensor]) for tensor in tensors}) == len(tensors)
    assert digests.checksum([rounded.view(128, 128).t()]) == digests.checksum([rounded.view(128, 128).t().contiguous()])
