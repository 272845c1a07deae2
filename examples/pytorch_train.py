"""Trains a small convolutional network to tell which way stripes run, in plain PyTorch.

python examples/pytorch_train.py --device cpu
python examples/pytorch_train.py --device loom
LOOM_DEVICE=WEBGPU python examples/pytorch_train.py --device loom
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loomgrad_torch  # noqa: F401 (which adds the device "loom")


def stripes(count: int) -> TensorDataset:
    """Noisy 12 × 12 images of waves in one of four directions."""
    labels, axis = torch.randint(4, (count,)), torch.arange(12.0)
    angles, phases = labels.view(-1, 1, 1, 1) * torch.pi / 4, torch.rand(count, 1, 1, 1) * 7
    waves = (axis * angles.cos() + axis[:, None] * angles.sin() + phases).sin()
    return TensorDataset(waves + torch.randn_like(waves), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="loom")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    device = arguments.device

    torch.manual_seed(0)
    batches = DataLoader(stripes(256), batch_size=32, shuffle=True)
    test_images, test_labels = (each.to(device) for each in stripes(128).tensors)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32, 4),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

    for epoch in range(arguments.epochs):
        model.train()
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            correct = (model(test_images).argmax(1) == test_labels).sum().item()
        print(f"epoch {epoch}: loss {loss.item():.4f}, accuracy {correct / len(test_labels):.3f}")


if __name__ == "__main__":
    main()
