import pytest
import torch

GPU = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
"""The CPU stands in for it when `make gpu-check` rehearses."""

real_gpu = pytest.mark.gpu(real=True)
