"""Fitting a module's outputs to a loss."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional

from fedmeld.errors import InvalidValueError

Loss = Callable[[Any, Any], Any]

IGNORED = -100
"""The class that torch's losses skip."""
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


class Objective:
    """The user's loss. By default cross-entropy for classes, binary for one output, and else the squared error."""

    def __init__(self, loss: Loss | None) -> None:
        self.loss = loss
        self.probabilities: bool | None = None
        """Whether the outputs are, once that is known."""
        self._axis: int | None = None
        self._outputs = 0
        """How many there are, once a loss for classes has seen them."""

    def __call__(self, outputs: Any, targets: Any, check: bool = False) -> Any:
        """`targets` are the whole batch, if the module took that. Their values cannot be checked under `vmap`."""
        loss = self.loss
        if loss is not None and not getattr(loss, "__module__", "").startswith("torch."):
            return loss(outputs, targets).mean()
        if isinstance(targets, Mapping):
            return _own_loss(outputs) if loss is None else self(outputs, _labels(targets), check)
        if self.probabilities is None:
            self.probabilities = loss is None and are_probabilities(outputs)
        outputs, classes = main_output(outputs), not targets.is_floating_point()
        if outputs.numel() == targets.numel():
            targets = targets.reshape(outputs.shape).to(outputs.dtype)  # or torch would broadcast (n, 1) against (n,)
            if loss is not None or not classes:
                return (loss or functional.mse_loss)(outputs, targets).mean()
            self._note(1, targets if check else None)
            logits = torch.logit(outputs, 1e-7) if self.probabilities else outputs
            return functional.binary_cross_entropy_with_logits(logits, targets)
        if loss is not None:
            if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
                targets = targets.squeeze(1) if targets.ndim == outputs.ndim else targets
                self._outputs = outputs.shape[1] if loss.ignore_index == IGNORED and outputs.ndim > 1 else 0
            return loss(outputs, targets).mean()
        if not classes:
            _refuse(f"Float targets of shape {tuple(targets.shape)} do not fit the outputs. Make classes integers")
        outputs, targets = self._by_class(outputs, targets.long())
        self._note(outputs.shape[1], targets if check else None)
        return functional.cross_entropy(outputs.clamp(1e-30).log() if self.probabilities else outputs, targets)

    def _note(self, outputs: int, targets: Any) -> None:
        self._outputs = outputs
        if targets is not None:
            self.check(targets)

    def check(self, targets: Any) -> None:
        """Raise if they are not the classes that the loss takes them for."""
        if (count := self._outputs) == 1 and ((targets != 0) & (targets != 1)).any():
            _refuse("Whole targets for one output must be 0 or 1. Make amounts floats, number classes from 0")
        if count > 1 and (((targets < 0) & (targets != IGNORED)) | (targets >= count)).any():
            _refuse(f"For {count} outputs, classes must be numbered from 0 to {count - 1}. Number them so")

    def _by_class(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """With the classes on the outputs' second axis, as for pixels. For tokens they come on the last."""
        shape, given = tuple(outputs.shape), tuple(targets.shape)
        axes = {1, len(shape) - 1} if self._axis is None else {self._axis}
        fits = [k for k in axes if given in (shape[:k] + shape[k + 1 :], (*shape[:k], 1, *shape[k + 1 :]))]
        if len(fits) != 1 or len(shape) < 2:
            flaw = "do not show which axis holds the classes" if fits else "do not fit"
            _refuse(f"Outputs of shape {shape} and targets of shape {given} {flaw}. Reshape them")
        self._axis, outputs = fits[0], outputs.movedim(fits[0], 1)
        return outputs, targets.reshape(outputs.shape[:1] + outputs.shape[2:])


def _own_loss(outputs: Any) -> Any:
    loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is None and (not torch.is_tensor(loss := main_output(outputs)) or loss.ndim):
        _refuse("A module that takes a dict as its batch must return its loss. Put the labels in the batch")
    return loss.mean()


def _labels(batch: Mapping[str, Any]) -> Any:
    if "labels" not in batch:
        _refuse("One of torch's losses needs 'labels' in the batch. Name them so")
    return batch["labels"]


def _refuse(advice: str) -> NoReturn:
    raise InvalidValueError(f"{advice}, or pass loss=function(outputs, targets).")
