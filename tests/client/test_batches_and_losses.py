"""The batches that `fit` takes, the losses that it chooses, and what an own loop may do."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedmeld as fm

INPUTS, CLASSES = torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0)), torch.arange(30).view(6, 5) % 3


@pytest.mark.parametrize(
    ("net", "inputs", "targets", "given", "loss"),
    [
        (nn.Linear(4, 3), INPUTS[0], CLASSES[0, :, None], None, lambda out: (out, CLASSES[0])),
        (nn.Linear(4, 3), INPUTS[0], CLASSES[0, :, None], nn.CrossEntropyLoss(), lambda out: (out, CLASSES[0])),
        (nn.Linear(4, 3), INPUTS, CLASSES, None, lambda out: (out.flatten(0, 1), CLASSES.flatten())),
        (nn.Conv1d(4, 3, 1), INPUTS.mT, CLASSES, None, lambda out: (out, CLASSES)),
        (nn.Conv1d(4, 3, 1), INPUTS.mT, CLASSES[:, None], None, lambda out: (out, CLASSES)),
    ],
)
def test_classes_in_a_column_for_each_token_or_for_each_pixel(net, inputs, targets, given, loss):
    expected = functional.cross_entropy(*loss(net(inputs))).item()
    assert fm.Client().fit(net, [(inputs, targets)], loss=given).metrics["train_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("outputs", "inputs", "targets", "message"),
    [
        (1, INPUTS[0], CLASSES[0] + 7, "Make amounts floats"),
        (1, INPUTS[0], CLASSES[0] % 2 + 1, "number classes from 0"),
        (2, INPUTS[0], CLASSES[0] % 2 + 1, "from 0 to 1"),
        (3, INPUTS[0], CLASSES[0].float(), "Make classes integers"),
        (5, INPUTS, CLASSES, "which axis"),
        (3, INPUTS, CLASSES[:, 0], "do not fit"),
    ],
)
def test_no_loss_is_guessed_for_targets_that_it_does_not_suit(outputs, inputs, targets, message):
    with pytest.raises(fm.InvalidValueError, match=message):
        fm.Client().fit(nn.Linear(4, outputs), [(inputs, targets)])


class ReturnsItsLoss(nn.Linear):
    def forward(self, features, labels=None):
        logits = super().forward(features)
        return {"logits": logits} | ({} if labels is None else {"loss": functional.cross_entropy(logits, labels)})


@pytest.mark.parametrize("told", ["mean", "dp_sgd(0.5, 0)"])
def test_a_dict_is_the_modules_arguments(told):
    net, plain = ReturnsItsLoss(4, 3), nn.Linear(4, 3)
    plain.load_state_dict(net.state_dict())
    update = fm.Client().fit(net, [{"features": INPUTS[0], "labels": CLASSES[0]}], told)
    torch.testing.assert_close(update.model, fm.Client().fit(plain, [(INPUTS[0], CLASSES[0])], told).model)
    assert update.weight == 5
    with pytest.raises(fm.InvalidValueError, match="must return its loss"):
        fm.Client().fit(net, [{"features": INPUTS[0]}], told)


def test_two_algorithms_may_hold_the_same_name():
    class AlsoHoldsM(fm.ClientAlgorithm):
        def hold(self, block):
            return {"m": np.full((1, 1), 9.0)}

    client, strategy = fm.Client(), fm.Strategy("client_momentum(0.5)", AlsoHoldsM())
    update = client.fit(np.zeros(1), [{"x": np.ones((7, 2))}], strategy, gradient=lambda *_: np.ones(1), lr=1)
    assert (update.model[0], client.state["momentum"][0], update.weight) == (-0.5, 0.5, 7)


def test_a_scaled_or_skipped_step_of_a_fused_optimiser_is_corrected_and_counted_rightly():
    def trained(net, scaler, factors):
        optimizer = torch.optim.SGD(net.parameters(), 0.25, fused=True)
        with fm.Client().correcting(net, optimizer, "fedprox(1), fednova", weight=1) as reply:
            for factor in factors:
                optimizer.zero_grad()
                scaler.scale(factor * functional.cross_entropy(net(INPUTS[0]), CLASSES[0])).backward()
                scaler.step(optimizer)
                scaler.update()
        return reply.update.model, reply.update.steps

    net = nn.Linear(4, 3)
    expected = trained(copy.deepcopy(net), torch.amp.GradScaler("cpu", enabled=False), [1, 1, 1])
    torch.testing.assert_close(trained(net, torch.amp.GradScaler("cpu"), [1, torch.inf, 1, 1]), expected)


def test_counting_steps_refuses_rates_that_move_apart():
    net = nn.Linear(4, 3)
    optimizer = torch.optim.SGD([{"params": [tensor]} for tensor in net.parameters()], 0.1)
    with fm.Client().correcting(net, optimizer, "fednova", weight=1):
        optimizer.step()
        optimizer.param_groups[1]["lr"] = 0.2
        with pytest.raises(fm.StrategyError, match="one rate"):
            optimizer.step()
