"""PEFT LoRA adapters, merged as the products B·A that they add to a model."""
