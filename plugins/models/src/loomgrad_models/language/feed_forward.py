"""The layers of a decoder that treat each token alone: one network, or a mixture of experts."""

from __future__ import annotations

import math

from loomgrad import Tensor, nn
from loomgrad.nn.gguf import Packed
from loomgrad_models.language.llama_config import LlamaConfig
from loomgrad_models.packed_layers import Matrices, PackedLinear

_FEW_ROWS = 8  # for an average expert: from here on, the core sorts rows into a grouped product


def _gated(config: LlamaConfig, gate: Tensor, up: Tensor) -> Tensor:
    if config.family.clamped_experts:
        gate, limit = gate.minimum(config.swiglu_limit), config.swiglu_limit
        return gate * (gate * config.swiglu_alpha).sigmoid() * (up.clip(-limit, limit) + 1)
    return (gate.silu() if config.hidden_act == "silu" else gate.gelu()) * up


class GatedFeedForward:
    def __init__(self, config: LlamaConfig, hidden: int) -> None:
        self.config, width, bias = config, config.hidden_size, config.mlp_bias
        self.gate_up_proj = nn.Linear(width, 2 * hidden, bias) if config.family.fused_gate else None
        if self.gate_up_proj is None:
            self.gate_proj = nn.Linear(width, hidden, bias)
            self.up_proj = nn.Linear(width, hidden, bias)
        self.down_proj = nn.Linear(hidden, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self.gate_up_proj is None:
            gate, up = self.gate_proj(x), self.up_proj(x)
        else:
            gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(_gated(self.config, gate, up))


class Router:
    def __init__(self, config: LlamaConfig) -> None:
        self.config, count = config, config.num_local_experts
        self.weight = Tensor.normal(count, config.hidden_size, std=0.02)
        self.bias = Tensor.zeros(count) if config.family.clamped_experts else None
        self.e_score_correction_bias = None
        if config.family.routing == "grouped_sigmoid":
            self.e_score_correction_bias = Tensor.zeros(count, requires_grad=False)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts of each row, and their float32 weights."""
        config, logits = self.config, x.float().linear(self.weight.float().T, self.bias)
        if self.e_score_correction_bias is None:
            weights, chosen = logits.softmax(-1).topk(config.num_experts_per_tok)
        else:
            merits = self._in_best_groups(logits.sigmoid() + self.e_score_correction_bias)
            chosen = merits.topk(config.num_experts_per_tok)[1]
            weights = logits.sigmoid().gather(-1, chosen)
        if config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * config.routed_scaling_factor

    def _in_best_groups(self, merits: Tensor) -> Tensor:
        """-inf for the experts of other groups. A group is as good as its best two."""
        count, kept = self.config.n_group, self.config.topk_group
        if kept == count:
            return merits
        groups = merits.unflatten(-1, (count, merits.shape[-1] // count))
        best = groups.topk(2)[0].sum(-1).topk(kept)[1]
        is_best = (best[:, None] == Tensor.arange(count, device=best.device)[:, None]).any(-1)
        return is_best[..., None].where(groups, -math.inf).flatten(-2)


class Experts:
    def __init__(self, config: LlamaConfig, hidden: int) -> None:
        self.config, width, bias = config, config.hidden_size, config.family.clamped_experts
        self.gate_proj = Matrices(config.num_local_experts, width, hidden, bias)
        self.up_proj = Matrices(config.num_local_experts, width, hidden, bias)
        self.down_proj = Matrices(config.num_local_experts, hidden, width, bias)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """(rows, width) through the experts (rows, k), as (rows, k, width)."""
        gate, up = (
            self._apply(each, x[:, None], chosen) for each in (self.gate_proj, self.up_proj)
        )
        return self._apply(self.down_proj, _gated(self.config, gate, up), chosen)

    def _apply(self, layer: Matrices | PackedLinear, x: Tensor, chosen: Tensor) -> Tensor:
        rows, count = chosen.shape[0], self.config.num_local_experts
        is_few = isinstance(rows, int) and rows * chosen.shape[1] < _FEW_ROWS * count
        if is_few and isinstance(layer, PackedLinear):  # only the chosen matrices are decoded
            packed = Packed(layer.packed.data[chosen], layer.packed.format)
            matrices = packed.decode().cast(layer.dtype)
        else:
            matrices = layer.weight[chosen]
        y = (x[:, :, None] @ matrices.transpose(-1, -2))[:, :, 0]
        return y if layer.bias is None else y + layer.bias[chosen]


class MixtureOfExperts:
    def __init__(self, config: LlamaConfig) -> None:
        hidden = config.moe_intermediate_size or config.intermediate_size
        self.gate, self.experts = Router(config), Experts(config, hidden)
        shared = config.shared_expert_intermediate_size or hidden * config.n_shared_experts
        self.shared_experts = GatedFeedForward(config, shared) if shared else None
        self.shared_expert_gate = None
        if config.shared_expert_intermediate_size:
            self.shared_expert_gate = nn.Linear(config.hidden_size, 1, False)

    def __call__(self, x: Tensor) -> Tensor:
        chosen, weights = self.gate(rows := x.flatten(0, 1))
        y = (self.experts(rows, chosen) * weights[..., None]).sum(1).cast(x.dtype).reshape(x.shape)
        if self.shared_experts is None:
            return y
        shared, gate = self.shared_experts(x), self.shared_expert_gate
        return y + (shared if gate is None else shared * gate(x).sigmoid())
