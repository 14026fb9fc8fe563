"""The stem's pooling equals PyTorch's, also where a window holds its maximum twice."""

import pytest
import torch
import torch.nn.functional as F

from onward.kernels.pooling import max_pool


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 8, 8), (2, 5, 7, 10), (1, 2, 2, 9)])
def test_values_and_gradients_are_pytorchs(shape):
    generator = torch.Generator().manual_seed(0)
    maps = torch.randint(-2, 3, shape, generator=generator).double().requires_grad_()
    ours, stock = max_pool(maps), F.max_pool2d(maps, 3, 2, 1)
    upstream = torch.randn(stock.shape, generator=generator, dtype=torch.float64)
    assert torch.equal(ours, stock)
    torch.testing.assert_close(*(torch.autograd.grad(pooled, maps, upstream) for pooled in (ours, stock)))
