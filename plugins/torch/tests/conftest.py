import pytest
import torch


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    monkeypatch.setenv("LOOM_TORCH_FALLBACK", "0")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
