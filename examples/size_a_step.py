"""Says how much memory and traffic a data-parallel training step needs on each of several devices.

The step is scheduled on NULL devices, which count the work and compute nothing.
"""

import argparse
from collections.abc import Callable

from loomgrad import Context, GlobalCounters, Tensor, nn
from loomgrad_models.bert import BertConfig, MaskedBert
from loomgrad_models.vision import ResNet, ResNetConfig

Model = Callable[[Tensor], Tensor]


def resnet50(batch: int, depth: int) -> tuple[Model, Tensor, Tensor]:
    depths = tuple(min(blocks, depth) for blocks in (3, 4, 6, 3))
    model = ResNet(ResNetConfig(depths=depths, id2label=dict.fromkeys(range(1000), "")))
    return model, Tensor.empty(batch, 3, 224, 224), Tensor.empty(batch, dtype="int32")


def bert(batch: int, depth: int) -> tuple[Model, Tensor, Tensor]:
    tokens = Tensor.empty(batch, 128, dtype="int32")
    return MaskedBert(BertConfig(num_hidden_layers=depth)), tokens, tokens


def main() -> None:
    models = {each.__name__: each for each in (resnet50, bert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--batch", type=int, default=32, help="for each device")
    parser.add_argument("--depth", type=int, default=12, help="the most blocks in a stage")
    arguments = parser.parse_args()
    if min(arguments.devices, arguments.batch, arguments.depth) < 1:
        parser.error("the numbers must be positive")

    devices = [f"NULL:{number}" for number in range(1, arguments.devices + 1)]
    with Context(DEVICE="NULL"):
        model, *batch = models[arguments.model](
            arguments.batch * arguments.devices, arguments.depth
        )
    inputs, targets = (each.shard(devices, 0).realize() for each in batch)
    for tensor in nn.state.get_parameters(model):
        tensor.replace(Tensor.empty(tensor.shape, device=devices, dtype=tensor.dtype))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
    Tensor.realize(*nn.state.get_parameters(optimizer))

    GlobalCounters.reset()
    with Tensor.train():
        model(inputs).sparse_categorical_crossentropy(targets).backward()
        optimizer.step()

    print(f"gradients: {sum(each.nbytes() for each in optimizer.params) / 1e6:.1f} MB")
    print(f"{'device':8}{'peak MB':>12}{'sent MB':>12}{'received MB':>14}")
    for name in devices:
        used = GlobalCounters.devices[name]
        peak, sent, received = used.mem_peak / 1e6, used.bytes_sent / 1e6, used.bytes_received / 1e6
        print(f"{name:8}{peak:12.1f}{sent:12.1f}{received:14.1f}")


if __name__ == "__main__":
    main()
