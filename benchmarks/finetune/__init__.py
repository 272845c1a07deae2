"""The fine-tuning example, beside transformers with peft."""
