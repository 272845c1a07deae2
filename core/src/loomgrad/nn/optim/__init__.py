"""Optimizers. A step is a set of ordinary writes, computed together."""

from loomgrad.nn.optim import lr_scheduler, swa_utils
from loomgrad.nn.optim.algorithms import LAMB, LARS, SGD, Adam, AdamW, Muon
from loomgrad.nn.optim.loss_scaling import GradScaler
from loomgrad.nn.optim.optimizer import Optimizer, OptimizerGroup

__all__ = [
    "LAMB", "LARS", "SGD", "Adam", "AdamW", "GradScaler", "Muon", "Optimizer", "OptimizerGroup",
    "lr_scheduler", "swa_utils",
]  # fmt: skip

for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__  # so that pickles name the public path
