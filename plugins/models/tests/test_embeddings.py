"""Sentence embeddings, against transformers' BERT pooled by hand."""

import json

import numpy as np
import pytest
import torch
import transformers

from loomgrad_models.embeddings import Embedder
from loomgrad_models.errors import ModelError


def write_modules(folder, *kinds, **pooling):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {"type": f"sentence_transformers.models.{x}", "path": paths.get(x, x)} for x in kinds
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.extended
def test_pooling_truncation_and_order(tmp_path, randomized, byte_tokenizer, close):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, vocab_size=257)
    (reference := randomized(transformers.BertModel(config))).save_pretrained(tmp_path)
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    modes = {f"pooling_mode_{x}": True for x in ("cls_token", "max_tokens", "mean_tokens")}
    write_modules(tmp_path, "Transformer", "Pooling", "Normalize", **modes)
    embed = Embedder(tmp_path)
    for texts in ["a text that is cut short", "one", "a few"], ["x"], ["once", "more"]:
        states = [reference(torch.tensor([byte_tokenizer.encode(x).ids[:12]]))[0][0] for x in texts]
        pooled = torch.stack([torch.cat([x[0], x.amax(0), x.mean(0)]) for x in states])
        close(torch.tensor(embed(texts)), torch.nn.functional.normalize(pooled))
    assert embed([]).shape == (0, 48)
    with pytest.raises(ModelError, match="token 257"):
        embed.of_tokens([[257]])
    write_modules(tmp_path, "Transformer", "Pooling", "Dense")
    with pytest.raises(ModelError, match="Dense"):
        Embedder(tmp_path)
    write_modules(tmp_path, "Transformer", "Pooling", pooling_mode_lasttoken=True)
    with pytest.raises(ModelError, match="lasttoken"):
        Embedder(tmp_path)


@pytest.mark.extended
def test_published_minilm():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat on the mat.", "Héllo"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(name)(**inputs)[0].detach()
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))
    np.testing.assert_allclose(Embedder(name)(texts), expected, atol=1e-5)
