"""Fitting a module's outputs to a loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

Loss = Callable[[Any, Any], Any]

_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "ToCopy")


def main_output(outputs: Any) -> Any:
    """Of several outputs, the logits or else the first."""
    if isinstance(outputs, Mapping):
        return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def are_probabilities(outputs: Any) -> bool:
    """Whether a sigmoid or softmax made them, by the graph that autograd recorded."""
    node = main_output(outputs).grad_fn
    while type(node).__name__.startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith(("Sigmoid", "Softmax"))


def loss_of(outputs: Any, targets: Any, loss: Loss | None, probabilities: bool) -> Any:
    """By default cross-entropy for integer targets (binary for a single output), and else the squared error."""
    if loss is not None and not getattr(loss, "__module__", "").startswith("torch."):
        return loss(outputs, targets).mean()
    outputs, classes = main_output(outputs), not targets.is_floating_point()
    single = outputs.numel() == targets.numel()
    if single:  # or torch would broadcast (n, 1) against (n,)
        targets = targets.reshape(outputs.shape).to(outputs.dtype)
    if loss is not None:
        return loss(outputs, targets).mean()
    if not classes:
        return functional.mse_loss(outputs, targets) if single else functional.cross_entropy(outputs, targets)
    if single:
        logits = torch.logit(outputs, 1e-7) if probabilities else outputs
        return functional.binary_cross_entropy_with_logits(logits, targets)
    return functional.cross_entropy(outputs.clamp(1e-30).log() if probabilities else outputs, targets.long())
