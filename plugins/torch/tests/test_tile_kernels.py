"""A kernel in the tile language as a PyTorch operator."""

import pytest
import torch
from torch.testing import assert_close

import loomgrad_torch  # noqa: F401
from loomgrad import tile
from loomgrad_dynamo import as_operator


@tile.kernel
def scaled_rows(table, picks, *, scale):
    out = tile.output((picks.shape[0], table.shape[1]), table.dtype)
    positive = tile.output(picks.shape, "int32")
    for rows in tile.grid(picks.shape[0]):
        out[rows, :] = values = (table[picks[rows], :] * scale).tanh()
        positive[rows] = (values > 0).sum(1)
    return out, positive


@scaled_rows.register_vjp
def _(gs, results, table, picks, *, scale):
    hot = picks.one_hot(table.shape[0]).cast(table.dtype)
    return hot.T @ (gs[0] * (1 - results[0].square()) * scale), None


def in_pytorch(table, picks, *, scale):
    values = (table[picks] * scale).tanh()
    return values, (values > 0).sum(1, dtype=torch.int32)


@pytest.mark.parametrize("door", ["eager", "loomgrad", "aot_eager", "device"])
def test_values_gradients_and_errors(door):
    def step(operator, table, picks, scale):
        values, counts = operator(table.T * 2, picks, scale=scale)
        return (values.sin().sum(1) * counts).sum()

    operator, device = as_operator(scaled_rows), "loom" if door == "device" else "cpu"
    torch.compiler.reset()
    is_plain = door in ("eager", "device")
    ours = step if is_plain else torch.compile(step, backend=door, fullgraph=True)
    for count, scale in (7, 0.5), (9, 0.5), (9, 3):
        table, picks = torch.randn(6, 5, requires_grad=True), torch.randint(5, (count,))
        found = ours(operator, table.to(device), picks.to(device), scale)
        expected = step(in_pytorch, table, picks, scale)
        assert_close(found.cpu(), expected)
        assert_close(*[torch.autograd.grad(each, table) for each in (found, expected)])
    with pytest.raises(IndexError, match="scaled_rows has an index"):
        ours(operator, table.to(device), picks.to(device) + 5, scale).item()
