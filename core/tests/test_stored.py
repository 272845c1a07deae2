"""What each release stored still opens.

`python core/tests/test_stored.py VERSION` adds a release's files to `stored/`, for good.
"""

import pickle
import sys
from pathlib import Path

import pytest

from loomgrad import Tensor, TinyJit, nn

RELEASES = Path(__file__).with_name("stored")


def new_training():
    model = nn.Linear(2, 1, bias=False)
    model.weight.assign(Tensor([[1.0, 2.0]])).realize()
    return {"model": model, "optimizer": nn.optim.Adam([model.weight], lr=0.25)}


@Tensor.train()
def train(training):
    training["optimizer"].zero_grad()
    training["model"](Tensor([3.0, -4.0])).square().sum().backward()
    training["optimizer"].step()
    return training["model"].weight.flatten().tolist()


def store(folder):
    train(training := new_training())
    nn.state.safe_save(nn.state.get_state_dict(training), folder / "training.safetensors")

    base, weight = Tensor([1, 2, 3], dtype="int16"), Tensor([3.0], requires_grad=True)
    weight.square().sum().backward()
    (folder / "tensors.pickle").write_bytes(pickle.dumps((base, base[1:], weight)))

    total = Tensor([0.0, 0.0])
    add = TinyJit(lambda x: total.assign(total + x @ x).sum())
    for _ in range(3):
        add(Tensor([1.0, 1.0]))
    (folder / "jit.pickle").write_bytes(pickle.dumps(add))


@pytest.fixture(params=["now", *sorted(each.name for each in RELEASES.glob("*"))])
def folder(request, tmp_path):
    if request.param != "now":
        return RELEASES / request.param
    store(tmp_path)
    return tmp_path


def test_ops_are_pickled_by_name_since_their_numbers_change():
    assert b"SHRINK" in pickle.dumps(Tensor([1, 2, 3])[1:])


def test_training_resumes(folder):
    resumed, unbroken = new_training(), new_training()
    nn.state.load_state_dict(resumed, nn.state.safe_load(folder / "training.safetensors"))
    train(unbroken)
    assert train(resumed) == pytest.approx(train(unbroken))


def test_pickled_tensors_keep_their_views_and_gradients(folder):
    base, tail, weight = pickle.loads((folder / "tensors.pickle").read_bytes())
    tail[0] = 7
    assert (base.tolist(), base.dtype.name) == ([1, 7, 3], "int16")
    assert (weight.requires_grad, weight.grad.tolist()) == (True, [6])


def test_a_pickled_recording_replays_with_its_state(folder):
    add = pickle.loads((folder / "jit.pickle").read_bytes())
    assert add(Tensor([1.0, 2.0])).item() == 2 * (6 + 5)


if __name__ == "__main__":
    (RELEASES / sys.argv[1]).mkdir(parents=True)
    store(RELEASES / sys.argv[1])
