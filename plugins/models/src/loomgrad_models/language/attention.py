"""The layers through which a decoder's tokens see the earlier ones."""

from __future__ import annotations

from loomgrad import Tensor, nn, scan
from loomgrad_models.language.caches import (
    KeysAndValues,
    LayerCache,
    Placement,
    RecurrentState,
    Scoring,
)
from loomgrad_models.language.llama_config import LlamaConfig
from loomgrad_models.language.rotary import Rotation
from loomgrad_models.layers import join_heads, split_heads


class CentredNorm:
    """An RMS norm that multiplies by 1 + its weight, before it rounds."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.eps = Tensor.zeros(width), eps

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (wide * scale * (1 + self.weight.float())).cast(x.dtype)


def norm_of(config: LlamaConfig, width: int | None = None) -> nn.RMSNorm | CentredNorm:
    kind = CentredNorm if config.family.centred_norms else nn.RMSNorm
    return kind(width or config.hidden_size, config.rms_norm_eps)


class GroupedQueryAttention:
    """Attention in which several query heads share one head of keys and values."""

    def __init__(self, config: LlamaConfig, rotate: Rotation, window: int | None) -> None:
        self.heads, self.key_heads = config.num_attention_heads, config.key_heads
        family, width, head = config.family, config.hidden_size, config.head_width
        self.rotate, self.is_gated = rotate, family.output_gate
        self.need = KeysAndValues(self.key_heads, head, head, window)
        scalar, cap = config.query_pre_attn_scalar, config.attn_logit_softcapping
        scale = scalar**-0.5 if scalar else config.attention_multiplier
        self.scoring = Scoring(window, scale, cap, None, config.attention_dropout)
        self.sizes = [self.heads * head * (1 + self.is_gated), *[self.key_heads * head] * 2]
        bias = config.attention_bias or family.qkv_bias
        self.qkv_proj = nn.Linear(width, sum(self.sizes), bias) if family.fused_qkv else None
        if self.qkv_proj is None:
            self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, x, bias) for x in self.sizes)
        self.o_proj = nn.Linear(self.heads * head, width, config.attention_bias)
        self.q_norm = norm_of(config, head) if family.head_norms else None
        self.k_norm = norm_of(config, head) if family.head_norms else None
        self.sinks = Tensor.zeros(self.heads) if family.sinks else None

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        if self.qkv_proj is None:
            queries, keys, values = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        else:
            queries, keys, values = self.qkv_proj(x).split(self.sizes, -1)
        queries = split_heads(queries, self.heads)
        keys, values = split_heads(keys, self.key_heads), split_heads(values, self.key_heads)
        if self.is_gated:
            queries, gate = queries.chunk(2, dim=-1)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries, keys = self.rotate(queries, at.positions), self.rotate(keys, at.positions)
        mixed = cache.attend(queries, keys, values, at, self.scoring._replace(sinks=self.sinks))
        return self.o_proj(join_heads(mixed * gate.sigmoid() if self.is_gated else mixed))


class LatentAttention:
    """DeepSeek's attention, in which every head's keys and values come from one short vector.

    Only that vector is cached: `kv_b_proj` is applied to the queries and to the result instead.
    """

    def __init__(self, config: LlamaConfig, rotate: Rotation, rank: int) -> None:
        width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.heads, self.plain, self.rank = heads, plain, rank
        self.rotate, self.is_interleaved = rotate, config.rope_interleave
        self.need = KeysAndValues(1, rank + rotated, rank)
        scale = config.rope.sharpening(config.max_position_embeddings) / (plain + rotated) ** 0.5
        self.scoring = Scoring(scale=scale, dropout=config.attention_dropout)
        self.q_proj = None
        if config.q_lora_rank:
            self.q_a_proj = nn.Linear(width, config.q_lora_rank, bias)
            self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank)
            self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (plain + rotated), False)
        else:
            self.q_proj = nn.Linear(width, heads * (plain + rotated), False)
        self.kv_a_proj_with_mqa = nn.Linear(width, rank + rotated, bias)
        self.kv_a_layernorm = nn.RMSNorm(rank)
        self.kv_b_proj = nn.Linear(rank, heads * (plain + value), False)
        self.o_proj = nn.Linear(heads * value, width, bias)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        own = self.q_proj(x) if self.q_proj else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        own, shared = split_heads(own, self.heads), self.kv_a_proj_with_mqa(x)[:, None]
        expansion = self.kv_b_proj.weight.unflatten(0, (self.heads, -1))
        latent = self.kv_a_layernorm(shared[..., : self.rank])
        queries = own[..., : self.plain] @ expansion[:, : self.plain]
        queries = queries.cat(self._rotated(own[..., self.plain :], at), dim=-1)
        keys = latent.cat(self._rotated(shared[..., self.rank :], at), dim=-1)
        mixed = cache.attend(queries, keys, latent, at, self.scoring)
        return self.o_proj(join_heads(mixed @ expansion[:, self.plain :].transpose(1, 2)))

    def _rotated(self, x: Tensor, at: Placement) -> Tensor:
        if self.is_interleaved:
            x = x.unflatten(-1, (x.shape[-1] // 2, 2)).transpose(-1, -2).flatten(-2)
        return self.rotate(x, at.positions)


class GatedDeltaNet:
    """Linear attention: each head keeps a matrix from keys to values, which each token corrects."""

    def __init__(self, config: LlamaConfig) -> None:
        width, taps = config.hidden_size, config.linear_conv_kernel_dim
        self.heads, self.key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key, value = config.linear_key_head_dim, config.linear_value_head_dim
        self.sizes = [self.key_heads * key, self.key_heads * key, self.heads * value]
        channels = sum(self.sizes)
        self.need = RecurrentState(((taps - 1, channels), (self.heads, key, value)))
        self.is_tiled = False
        """Whether the heads of values take the keys' in turn, as in GGUF files, and not in runs."""
        self.in_proj_qkv = nn.Linear(width, channels, False)
        self.in_proj_z = nn.Linear(width, self.heads * value, False)
        self.in_proj_b = nn.Linear(width, self.heads, False)
        self.in_proj_a = nn.Linear(width, self.heads, False)
        self.conv1d = nn.Conv1d(channels, channels, taps, groups=channels, bias=False)
        self.dt_bias, self.A_log = Tensor.ones(self.heads), Tensor.zeros(self.heads)
        self.norm = nn.RMSNorm(value, config.rms_norm_eps)
        self.out_proj = nn.Linear(self.heads * value, width, False)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        x = x if at.mask is None else at.mask[..., None].where(x, 0)
        (batch, count, _), shapes = x.shape, self.need.shapes
        zeros = [Tensor.zeros(batch, *each, device=x.device, dtype="float32") for each in shapes]
        earlier, memory = cache.state(zeros, at)
        inputs, taps = earlier.cat(self.in_proj_qkv(x).float(), dim=1), self.conv1d.weight[:, 0].T
        first, *others = (inputs[:, tap : tap + count] * taps[tap] for tap in range(len(taps)))
        queries, keys, values = sum(others, first).silu().split(self.sizes, -1)
        queries, keys = self._unit_heads(queries), self._unit_heads(keys)
        rate = (self.in_proj_a(x).float() + self.dt_bias).softplus() * self.A_log.float().exp()
        steps = (
            queries * queries.shape[-1] ** -0.5,
            keys,
            values.unflatten(-1, (self.heads, values.shape[-1] // self.heads)),
            (-rate).exp()[..., None],
            self.in_proj_b(x).float().sigmoid()[..., None],
        )
        if isinstance(count, int) and count == 1:
            memory, mixed = _delta_rule(memory, [each[:, 0] for each in steps])
            mixed = mixed[None]
        else:
            memory, mixed = scan(_delta_rule, memory, [each.transpose(0, 1) for each in steps])
        cache.keep([inputs[:, count : count + len(taps) - 1], memory], at)
        mixed = self.norm(mixed.transpose(0, 1).cast(x.dtype)).flatten(2)
        return self.out_proj(mixed * self.in_proj_z(x).silu())

    def _unit_heads(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (self.key_heads, x.shape[-1] // self.key_heads))
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        repeats = self.heads // self.key_heads
        return x.repeat(1, 1, repeats, 1) if self.is_tiled else x.repeat_interleave(repeats, 2)


def _delta_rule(memory: Tensor, token: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`memory` is (batch, heads, key width, value width)."""
    query, key, value, decay, strength = token
    error = value - (memory * key[..., None]).sum(-2) * decay
    memory = memory * decay[..., None] + key[..., None] * (error * strength)[..., None, :]
    return memory, (memory * query[..., None]).sum(-2)
