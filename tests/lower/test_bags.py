import pytest
import torch
import torch.nn.functional as F
from harness import randn

BACKWARDS = [
    "aten._embedding_bag_backward.default",
    "aten._embedding_bag_per_sample_weights_backward.default",
]


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "sum", "is_weighted": True, "include_last_offset": True, "padding_idx": 0},
    ],
    ids=["sum", "padded mean", "weighted"],
)
def test_bags_of_any_length_and_their_gradients(gpu, settings):
    given = {name: x for name, x in settings.items() if name != "is_weighted"}

    def fn(ids, table, offsets, weights):
        return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **given).relu()

    ids, offsets = torch.randint(7, (40,)), torch.tensor([0, 0, 1, 9, 9, 33, 40])
    weights = randn(40, grad=True) if "is_weighted" in settings else None
    gpu.matches_eager(fn, ids, randn(7, 24, grad=True), offsets, weights, fallbacks=BACKWARDS)


@torch.no_grad()
def test_tables_share_a_launch(gpu):
    def fn(ids, *tables):
        return torch.stack(
            [F.embedding_bag(ids[k], x, mode="sum") for k, x in enumerate(tables)], 1
        )

    ids = torch.randint(50, (4, 16, 5), dtype=torch.int32)
    report = gpu.matches_eager(fn, ids, *(randn(50, 16, dtype=torch.bfloat16) for _ in range(4)))
    assert len(report.kernels) == 1
