"""Guesses the word behind each [MASK] in a text, with BERT."""

import argparse
import sys

from loomgrad import Tensor
from loomgrad.extend import LoomError
from loomgrad_models.bert import MaskedBert
from loomgrad_models.folder import Folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help='such as "The capital of France is [MASK]."')
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    arguments = parser.parse_args()

    tokenizer = Folder(arguments.model).tokenizer()
    encoded = tokenizer.encode(arguments.text)
    hidden = [at for at, token in enumerate(encoded.tokens) if token == "[MASK]"]
    if not hidden:
        sys.exit("the text has no [MASK]")
    logits = MaskedBert.from_pretrained(arguments.model)(Tensor([encoded.ids]))
    shares, guesses = logits[0, hidden].softmax().topk(5)
    shares.realize(guesses)
    for row in zip(guesses.tolist(), shares.tolist(), strict=True):
        pairs = zip(*row, strict=True)
        print(", ".join(f"{tokenizer.id_to_token(token)} {share:.1%}" for token, share in pairs))


if __name__ == "__main__":
    try:
        main()
    except LoomError as error:
        sys.exit(str(error))
