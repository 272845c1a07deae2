"""Models that continue text, and what it takes to run them."""

from loomgrad_models.language.decoder import Decoder
from loomgrad_models.language.examples import padded, read_examples
from loomgrad_models.language.generation import Generator
from loomgrad_models.language.gpt2 import GPT2, GPT2Config
from loomgrad_models.language.llama import Llama
from loomgrad_models.language.llama_config import LlamaConfig
from loomgrad_models.language.loading import load
from loomgrad_models.language.vocabulary import Vocabulary
from loomgrad_models.sampling import Sampler

__all__ = [
    "GPT2",
    "Decoder",
    "GPT2Config",
    "Generator",
    "Llama",
    "LlamaConfig",
    "Sampler",
    "Vocabulary",
    "load",
    "padded",
    "read_examples",
]
