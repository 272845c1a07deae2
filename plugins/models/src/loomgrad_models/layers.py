"""The parts that transformers have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from loomgrad import Tensor, UOp, nn
from loomgrad_models.errors import ModelError

Position: TypeAlias = int | UOp
"""A place in a sequence. As a bound `Variable`, it lets one recording serve every place."""

Activation: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x.gelu(approximate="none"),
    "gelu_new": Tensor.gelu,
    "gelu_pytorch_tanh": Tensor.gelu,
    "quick_gelu": lambda x: x.quick_gelu(),
    "relu": Tensor.relu,
}


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"{width} cannot be divided among {heads} heads")


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, time, heads × width) as (batch, heads, time, width)."""
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def positions(start: Position, count: Position, beside: Tensor) -> Tensor:
    return Tensor.arange(start, start + count, device=beside.device)


def check_fits(tokens: Tensor, **others: Tensor | None) -> None:
    for name, each in others.items():
        if each is not None and each.shape not in (tokens.shape, (1, tokens.shape[1])):
            raise ModelError(f"{name} has shape {each.shape}, but the tokens have {tokens.shape}")


def embedded(table: Callable[[Tensor], Tensor], tokens: Tensor, padding: int | None) -> Tensor:
    """The tokens' vectors, of which that of `padding` gets no gradient."""
    x = table(tokens)
    if padding is None or not (Tensor.training or x.requires_grad):
        return x
    return (tokens == padding)[..., None].where(x.detach(), x)


class KeyValueCache:
    """One layer's keys and values for up to `capacity` positions, allocated at the first write.

    No gradient flows through it, which spares each step the bookkeeping of all the earlier ones.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._stores: list[Tensor] = []

    def extend(self, start: Position, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Writes the keys and values from `start` on, and gives all those up to their end."""
        batch, heads, count, _ = keys.shape
        for new in (keys, values)[len(self._stores) :]:
            shape = batch, heads, self.capacity, new.shape[-1]
            zeros = Tensor.zeros(shape, device=new.device, dtype=new.dtype)
            self._stores.append(zeros.shard_like(new).realize())
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[:, :, start : start + count] = new.detach()
        return [store[:, :, : start + count] for store in self._stores]


def causal_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Position,
    cache: KeyValueCache | None,
    dropout: float = 0.0,
) -> Tensor:
    """Each position attends to itself and to those before it, in `cache` too."""
    if cache is None:
        return queries.scaled_dot_product_attention(
            keys, values, dropout_p=dropout, is_causal=True, enable_gqa=True
        )
    count, mask = queries.shape[2], None
    keys, values = cache.extend(start, keys, values)
    if not isinstance(count, int) or count > 1:
        mask = positions(start, count, keys)[:, None] >= positions(0, start + count, keys)
    return queries.scaled_dot_product_attention(keys, values, mask, dropout, enable_gqa=True)


class Attention:
    """Multi-head attention from a sequence to itself, or to a `context` of `context_width`."""

    def __init__(
        self,
        width: int,
        heads: int,
        context_width: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        self.heads, self.dropout = heads, dropout
        self.q_proj = nn.Linear(width, width, bias)
        self.k_proj = nn.Linear(context_width or width, width, bias)
        self.v_proj = nn.Linear(context_width or width, width, bias)
        self.out_proj = nn.Linear(width, width)

    def __call__(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self.attend(x, *self.keys_and_values(x if context is None else context), mask)

    def keys_and_values(self, context: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.k_proj(context), self.v_proj(context)
        return split_heads(keys, self.heads), split_heads(values, self.heads)

    def attend(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        queries = split_heads(self.q_proj(x), self.heads)
        mixed = queries.scaled_dot_product_attention(keys, values, mask, self.dropout)
        return self.out_proj(join_heads(mixed))

    def causal(self, x: Tensor, start: Position = 0, cache: KeyValueCache | None = None) -> Tensor:
        queries = split_heads(self.q_proj(x), self.heads)
        mixed = causal_attention(queries, *self.keys_and_values(x), start, cache, self.dropout)
        return self.out_proj(join_heads(mixed))


class FeedForward:
    def __init__(
        self, width: int, hidden: int, activation: Activation, dropout: float = 0.0
    ) -> None:
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.activation, self.dropout = activation, dropout

    def __call__(self, x: Tensor) -> Tensor:
        return self.fc2(ACTIVATIONS[self.activation](self.fc1(x)).dropout(self.dropout))
