"""Optimizers. A step is a set of ordinary writes, computed together."""

from loomgrad.nn.optim.algorithms import LAMB, LARS, SGD, Adam, AdamW, Muon
from loomgrad.nn.optim.optimizer import Optimizer, OptimizerGroup

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that pickles name the public path
