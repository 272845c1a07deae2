"""PyTorch's three ways in. Each has a shape of its own, by which the tests find its kernels."""

import torch

import loomgrad_torch  # noqa: F401


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = torch.nn.Tanh()

    def forward(self, x):
        hidden = self.activation(x)
        return hidden * x


compiled = torch.compile(Model(), backend="loomgrad", dynamic=False)
compiled(torch.ones(11, requires_grad=True)).sum().backward()
Model()(torch.ones(13).to("loom")).cpu()
compiled(torch.ones(17, 1).to("loom")).cpu()
