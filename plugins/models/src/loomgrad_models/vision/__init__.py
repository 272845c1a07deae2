"""Image classifiers. Each maps normalised NCHW images to logits, and has `labels`."""

from loomgrad_models.vision.efficientnet import EfficientNet, EfficientNetConfig
from loomgrad_models.vision.resnet import ResNet, ResNetConfig, TimmResNet

__all__ = ["EfficientNet", "EfficientNetConfig", "ResNet", "ResNetConfig", "TimmResNet"]
