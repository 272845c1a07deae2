"""Checks of sharded training, each against the same program on whole weights and whole batches.

On a machine with GPUs: mpiexec -n 2 python sharded.py FOLDER
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loomgrad_distributed as distributed
from loomgrad import Tensor, TinyJit, nn
from loomgrad.extend import FileFormatError, JitWarning, LoomError
from loomgrad_distributed import DistributedError
from loomgrad_models.language import Llama, LlamaConfig

RANK, SIZE, _, _ = distributed.init(timeout=200)
warnings.simplefilter("error", JitWarning)
FOLDER = Path(sys.argv[1])
WIDTH, WORDS, BATCH = 5, 7, 12


class Model:
    """No size divides evenly, and a rank may have nothing of `gain`."""

    def __init__(self, seed=0):
        Tensor.manual_seed(seed)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)]
        self.layers[1].weight.requires_grad = False
        self.gain, self.head = Tensor(1.5), self.words.weight.T

    def __call__(self, tokens):
        x = self.words(tokens)
        for layer in (*self.layers, self.layers[0]):
            x = layer(x).tanh()
        return (self.gain * x @ self.head).sparse_categorical_crossentropy(WORDS - 1 - tokens)


def batch(number, is_sharded):
    tokens = np.random.default_rng(number).integers(0, WORDS, BATCH, np.int32)
    return Tensor(np.split(tokens, SIZE)[RANK] if is_sharded else tokens)


class Run:
    def __init__(self, is_sharded, seed=0, passes=1, records=True):
        model = distributed.shard(Model(seed + RANK)) if is_sharded else Model(seed)
        optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 0.05)
        self.state = {"model": model, "optimizer": optimizer}
        self.model, self.is_sharded, self.passes = model, is_sharded, passes

        @Tensor.train()
        def step(*batches):
            optimizer.zero_grad()
            loss = sum(model(each).backward().detach() for each in batches)
            norm = nn.utils.clip_grad_norm_(optimizer.params, 0.5)
            optimizer.step()
            return (distributed.all_reduce(loss, "mean") if is_sharded else loss).stack(norm)

        self.step = TinyJit(step) if records else step

    def losses(self, start, end):
        """Each with the norm of its gradients."""

        def batches(number):
            return [batch([number, at], self.is_sharded) for at in range(self.passes)]

        return [self.step(*batches(number)).tolist() for number in range(start, end)]


def same_weights(ours, theirs):
    for name, weight in nn.state.get_state_dict(ours).items():
        expected = nn.state.get_state_dict(theirs)[name].numpy()
        assert_allclose(weight.numpy(), expected, rtol=1e-4, atol=1e-5, err_msg=name)


def training():
    """With tied, frozen and reused weights, and two backward passes to a step."""
    ours, alone = Run(True, passes=2), Run(False, passes=2, records=False)
    assert_allclose(ours.losses(0, 2), alone.losses(0, 2), rtol=1e-5)
    recorded = ours.step._latest
    assert_allclose(ours.losses(2, 4), alone.losses(2, 4), rtol=1e-5)
    assert ours.step._latest is recorded is not None
    same_weights(ours.model, alone.model)
    optimizer = ours.state["optimizer"]
    assert [len(each) for each in optimizer.m] == [-(-n // SIZE) for n in (35, 25, 5, 1)]


def ragged():
    """Each rank has a batch of another size, and only one reads its loss."""
    ours, alone = Run(True).model, Run(False).model
    batches = [Tensor(np.arange(1 + 40 * rank, dtype=np.int32) % WORDS) for rank in range(SIZE)]
    loss = ours(batches[RANK]).backward()
    if RANK == 0:
        assert_allclose(loss.item(), alone(batches[0]).item(), rtol=1e-5)
    for each in batches:
        (alone(each) / SIZE).backward()
    assert_allclose(ours.words.weight.grad.numpy(), alone.words.weight.grad.numpy(), atol=1e-6)


def tools():
    """One rank's overflow makes all skip the step. An average of sharded weights is sharded."""
    model = distributed.shard({"w": Tensor.ones(SIZE + 1)})
    optimizer, scaler = nn.optim.SGD([model["w"]], lr=1), nn.optim.GradScaler(init_scale=4)
    averaged = nn.optim.swa_utils.AveragedModel(model)
    for first in (np.inf, 3.0):
        optimizer.zero_grad()
        with Tensor.train():
            scaler.scale((model["w"] * Tensor([first] + [1.0] * SIZE)).sum()).backward()
            scaler.step(optimizer)
        scaler.update()
        averaged.update_parameters(model)
    assert (model["w"].tolist(), scaler.get_scale()) == ([-2] + [0] * SIZE, 2)
    assert distributed.broadcast(averaged.module["w"]).tolist() == [-0.5] + [0.5] * SIZE
    assert nn.utils.clip_grad_norm_(model["w"], 1, np.inf).item() == 3


def loading():
    source, ours = Model(3), distributed.shard(Model())
    nn.state.safe_save(nn.state.get_state_dict(source), path := FOLDER / f"weights{RANK}")
    nn.state.load_state_dict(ours, nn.state.safe_load(path))
    same_weights(ours, source)
    for model in (ours, source):
        model.head.assign(model.head + Tensor.arange(WORDS))
        model.gain *= 2
    nn.state.safe_save(nn.state.get_state_dict(ours), path)
    assert_array_equal(
        nn.state.safe_load(path)["words.weight"].numpy(), source.words.weight.numpy()
    )
    assert ours.gain.item() == 3
    nn.state.load_state_dict(ours, {"gain": Tensor(2.0, dtype="bfloat16")}, strict=False)
    assert (ours.gain.dtype.name, ours.gain.item()) == ("bfloat16", 2)


def pretrained():
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    paths = nn.state.get_state_dict(Llama(LlamaConfig(**sizes)))
    arrays = [
        np.arange(at, at + x.numel(), dtype=np.float32) for at, x in enumerate(paths.values())
    ]
    stored = {
        f"model.{path.replace('blocks', 'layers')}": Tensor(array.reshape(paths[path].shape))
        for path, array in zip(paths, arrays, strict=True)
    }
    (folder := FOLDER / f"model{RANK}").mkdir()
    (folder / "config.json").write_text(json.dumps(sizes))
    nn.state.safe_save(stored, folder / "model.safetensors")
    model = Llama.from_pretrained(folder, "bfloat16", shard=distributed.shard)
    for part, array in zip(nn.state.get_parameters(model), arrays, strict=True):
        assert (part.dtype.name, len(part)) == ("bfloat16", -(-len(array) // SIZE))
    assert model.norm.weight.tolist() == arrays[-1].tolist()


def recordings():
    """Made before the weights were sharded, and with them as arguments."""
    first, second = {"w": Tensor([1.0, 2.0])}, distributed.shard({"w": Tensor([3.0, 4.0])})
    captured, given = TinyJit(lambda: first["w"].sum()), TinyJit(lambda model: model["w"].sum())
    assert [captured().item() for _ in range(3)] == [3] * 3
    distributed.shard(first)["w"].assign(1)
    assert [captured().item() for _ in range(3)] == [2] * 3
    assert [given(each).item() for each in [first] * 3 + [second] * 3] == [2] * 3 + [7] * 3


def refusals():
    layer = nn.Linear(2, 2)
    early = nn.optim.SGD(nn.state.get_parameters(layer))
    params = nn.state.get_parameters(distributed.shard(layer))
    for kind in (nn.optim.LAMB, nn.optim.LARS, nn.optim.Muon):
        with pytest.raises(ValueError, match=f"{kind.__name__} needs each weight whole"):
            kind(params)
    layer.bias.grad = Tensor.ones(2)
    with pytest.raises(RuntimeError, match="shard it first"), Tensor.train():
        early.step()
    with pytest.raises(LoomError, match="view of a sharded weight"):
        layer.weight[0] = 1
    with pytest.raises(LoomError, match="cannot take a sharded weight"):
        layer.weight.sum().gradient(layer.weight)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(layer)
    with pytest.raises(ValueError, match="weight is sharded"):
        nn.state.save_checkpoint(FOLDER / "never", layer)
    if SIZE > 1:
        with pytest.raises(DistributedError, match=r"(?s)gathers weight.*gathers bias"):
            (layer.bias if RANK else layer.weight).numpy()
        distributed.barrier()


def checkpoints():
    """It goes on bit for bit, and a checkpoint moves between sharded and whole models."""
    ours, path = Run(True), FOLDER / "run"
    ours.losses(0, 2)
    for _ in range(2):
        distributed.save_checkpoint(path, ours.state, steps=2)
    expected = ours.losses(2, 4)
    assert len(list(Path(f"{path}.shards").iterdir())) == 1
    for resumed in (ours, Run(True, seed=9, records=False), whole := Run(False, records=False)):
        assert distributed.load_checkpoint(path, resumed.state) == {"steps": 2}
        if resumed is whole:
            distributed.save_checkpoint(FOLDER / "whole", whole.state)
        assert_allclose(resumed.losses(2, 4), expected, rtol=0 if resumed is ours else 1e-5)
    distributed.load_checkpoint(FOLDER / "whole", ours.state)
    assert ours.losses(2, 4) == expected

    other = distributed.shard({"gain": Tensor.ones(2)})
    with pytest.raises(FileFormatError, match=r"gain is float32\[\] .* but float32\[2\]"):
        distributed.load_checkpoint(path, ours.state | {"model": vars(ours.model) | other})
    if RANK == SIZE - 1:
        next(FOLDER.glob(f"run.shards/*/rank-{RANK}.*")).unlink()
    with pytest.raises((OSError, DistributedError), match=f"rank-{SIZE - 1}.safetensors"):
        distributed.load_checkpoint(path, ours.state)
    same_weights(ours.model, whole.model)


CHECKS = training, ragged, tools, loading, pretrained, recordings, refusals, checkpoints
if __name__ == "__main__":
    for check in CHECKS:
        if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
            check()
            if RANK == 0:
                print(check.__name__, flush=True)
