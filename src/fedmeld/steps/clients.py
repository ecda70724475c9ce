"""Client algorithms that steer the shared model: what they are told, and the ones that correct drift.

Each is arithmetic on vectors with a leading axis of clients. A real device is a block of one.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedmeld.cohort.cohort import Cohort, normalised
from fedmeld.errors import RoundError, StrategyError, listing
from fedmeld.models.containers import Flat
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Beta, NotNegative
from fedmeld.steps.averages import Mean
from fedmeld.steps.base import Context, Extra, Filter, Rule, State, Step
from fedmeld.steps.roster import note, recall

type Vectors = Any
"""One row for each client: a NumPy array or a torch tensor, so only their common operators apply."""

Gradient = Callable[[Vectors], Vectors]

_STEPS = Extra(least=1, most=1e9)


class Trained(NamedTuple):
    """A block after local training. Each array has one row for each client."""

    w: Array
    steps: Array
    """K, with each step counted as far as momentum carries it."""
    reach: Array
    """Kη, likewise."""
    held: Mapping[str, Array]
    """What `ClientAlgorithm.hold` gave, as the steps left it."""
    losses: Array | None = None
    held_by: Sequence[Mapping[str, Array]] = ()
    """The same for each algorithm, since two may use one name."""


class Block(ABC):
    """Clients that train side by side, as an algorithm sees them. A model is one vector."""

    start: Array
    """The global model for each client, with its own local tensors."""
    shared: slice
    """The part of a vector that the server's strategy merges."""
    round: int
    states: Sequence[State]
    """What each client keeps between rounds. Replace entries to change them."""
    told: Sequence[State]
    """What `ClientAlgorithm.tell` gave for each client."""
    lost_state: list[bool]

    @abstractmethod
    def train(self, start: Array, algorithms: Sequence["ClientAlgorithm"] = (), **changes: Any) -> Trained:
        """Train from there on the clients' own data. `changes` may set epochs, local_steps, lr and the like."""

    def stacked(self, key: str, default: Array) -> Array:
        """Each client's vector of that name, or its row of `default`."""
        rows = [state.get(key, row) for state, row in zip(self.states, default, strict=True)]
        if any(row.shape != default.shape[1:] for row in rows):
            raise StrategyError(f"The client's state {key!r} was made for another model or other personal layers.")
        return np.stack(rows, dtype=default.dtype)

    def store(self, key: str, vectors: Array) -> None:
        """Give each client its row, unless that is not finite: one bad round must not spoil all later ones."""
        for state, row in zip(self.states, vectors, strict=True):
            if np.isfinite(row).all():
                state[key] = row.copy()


class ClientAlgorithm(Step):
    """Changes how clients train. Every method is optional."""

    needs_base: ClassVar[bool] = True
    personalises: ClassVar[bool] = False
    """Each client ends with a model of its own."""
    needs_gradient: ClassVar[bool] = False
    """It takes gradients or trains by itself, so it cannot run inside the user's own loop."""

    @property
    def counts_steps(self) -> bool:
        return "steps" in self.extras

    def objection(self, other: Step) -> str | None:
        if (
            self.counts_steps
            and isinstance(other, ClientAlgorithm)
            and (other.counts_steps or type(other) is ClientMomentum)
        ):
            return "it must know how far a client's steps carry a gradient, which the other changes"
        return None

    # On the server

    def local_tensors(self, model: Flat) -> frozenset[str]:
        return frozenset()

    def tell(self, state: State, client: str) -> State:
        """Arrays to send to a client with the model."""
        return {}

    def receive(self, cohort: Cohort, context: Context) -> Cohort:
        """The cohort that the filters get."""
        return cohort

    # On the clients

    def hold(self, block: Block) -> dict[str, Array]:
        """Arrays that `correct` needs, with one row for each client or one for all."""
        return {}

    def gradient(self, w: Vectors, on_batch: Gradient, on_another: Callable[[], Gradient]) -> Vectors:
        """The gradient to step along. `on_another()` gives the gradient function of a new, independent batch."""
        return on_batch(w)

    def correct(self, gradient: Vectors, w: Vectors, held: Mapping[str, Vectors]) -> None:
        """Change the gradient in place, before the optimiser takes it."""

    def keep(self, block: Block, trained: Trained) -> None:
        """Update the clients' states after a round's training."""

    def report(self, block: Block, trained: Trained) -> Mapping[str, Array]:
        """Each client's value of the `extras` that it declares, beyond "steps" and "lr"."""
        return {}

    def personalise(self, block: Block, w: Array) -> Array:
        """The models that the clients use themselves."""
        return w


class FedProx(ClientAlgorithm):
    """Pull each client towards the global model x: gradient + μ(w − x).

    Keeps no state. Li et al., 2020.
    """

    mu: NotNegative = 0.01

    name = "fedprox"

    def hold(self, block: Block) -> dict[str, Array]:
        return {"x": block.start[:1, block.shared].copy()}

    def correct(self, gradient: Vectors, w: Vectors, held: Mapping[str, Vectors]) -> None:
        shared = held["x"].shape[1]
        pull = w[:, :shared] - held["x"]
        pull *= self.mu
        gradient[:, :shared] += pull


class ClientMomentum(ClientAlgorithm):
    """Each client keeps m ← βm + (1 − β)g across rounds, and steps along m.

    Honest deltas then vary less, which helps a robust rule. Keeps one model of state on each
    client. Karimireddy et al., 2021.
    """

    beta: Beta = 0.9

    def hold(self, block: Block) -> dict[str, Array]:
        return {"m": block.stacked("momentum", np.zeros_like(block.start))}

    def correct(self, gradient: Vectors, w: Vectors, held: Mapping[str, Vectors]) -> None:
        m = held["m"]
        m *= self.beta
        gradient *= 1 - self.beta
        m += gradient
        gradient[...] = m

    def keep(self, block: Block, trained: Trained) -> None:
        block.store("momentum", trained.held["m"])


class FedNova(ClientAlgorithm):
    """Normalised averaging, for clients that take unequal numbers of steps: Δ = (Σ pᵢKᵢ) · Σ pᵢΔᵢ/Kᵢ.

    Needs each update's `steps`, and plain or momentum SGD. Wang et al., 2020. Before a defence, the
    median K stands for Σ pᵢKᵢ, since a bad client could claim any.
    """

    name = "fednova"
    extras: ClassVar = {"steps": _STEPS}

    def receive(self, cohort: Cohort, context: Context) -> Cohort:
        steps = np.array([context.extras[name]["steps"] for name in cohort.names])
        typical = np.median(steps) if context.defended else normalised(cohort.weights) @ steps
        return cohort.scaled(typical / steps)


class Scaffold(ClientAlgorithm):
    """Cancel client drift with controls: gradient − cᵢ + c, and cᵢ⁺ = cᵢ − c + (x − yᵢ)/(Kη).

    The server derives c ← c + Σ(cᵢ⁺ − cᵢ)/N from each update's `steps` and `lr`. N is its
    `population`, or else the clients known so far. Clients weigh equally, and commit cᵢ⁺ once told
    that their update was accepted. Needs plain or momentum SGD, and no defence. Keeps one model of
    state on the server and two on each client. Karimireddy et al., 2020, option II. If a client has
    lost its control, c is no longer their mean, so all start again from zero.
    """

    extras: ClassVar = {"steps": _STEPS, "lr": Extra(1e-30, 1e30), "lost_state": Extra(0, 1, default=0)}

    def objection(self, other: Step) -> str | None:
        if isinstance(other, Filter | Rule) and other.defence:
            return "the controls would carry a client's delta past it, unguarded"
        if isinstance(other, Filter | Rule) and not isinstance(other, Mean):
            return "the controls assume a plain mean in which clients weigh equally"
        return super().objection(other)

    def tell(self, state: State, client: str) -> State:
        accepted = {"scaffold.accepted": recall(state, "accepted", [client], 0)}
        return accepted | ({"scaffold.c": state["c"]} if "c" in state else {})

    def receive(self, cohort: Cohort, context: Context) -> Cohort:
        state, work = context.state, [context.extras[name] for name in cohort.names]
        if lost := [name for name in cohort.names if context.extras[name]["lost_state"]]:
            logging.getLogger("fedmeld").warning("scaffold restarts its controls: %s lost theirs", listing(lost))
            state.clear()
            return cohort.reweighted(np.ones(len(cohort)))
        note(state, "accepted", cohort.names, context.round + 1)
        known, before = len(state["accepted"]), int(state.get("population", 0))
        if context.population and known > context.population:
            raise RoundError(f"scaffold has heard from {known} clients, and the population is {context.population}.")
        population = context.population or max(before, known, context.available)
        # cᵢ⁺ − cᵢ = −c − Δᵢ/(Kη), so no client need upload a second model.
        c = cohort.delta(cohort.sum([-1 / (done["steps"] * done["lr"] * population) for done in work]))
        if "c" in state:
            c += state["c"] * ((before - len(cohort)) / population)
        state.update(c=c, population=np.array(population))
        return cohort.reweighted(np.ones(len(cohort)))

    def hold(self, block: Block) -> dict[str, Array]:
        correction = np.zeros_like(block.start[:, block.shared])
        for row, (state, told) in enumerate(zip(block.states, block.told, strict=True)):
            if "scaffold.accepted" not in told:
                raise StrategyError("scaffold needs the server's control: give the client server.instructions(name).")
            block.lost_state[row] = not self._settle(state, int(told["scaffold.accepted"][0]))
            if not block.lost_state[row]:
                correction[row] = told.get("scaffold.c", 0) - state.get("scaffold.control", 0)
        return {"correction": correction}

    @staticmethod
    def _settle(state: State, accepted: int) -> bool:
        """Keep the control of the last round that the server accepted. False if the client does not have it."""
        controls = {
            int(state.pop(f"scaffold.{kind}_round")): state.pop(f"scaffold.{kind}")
            for kind in ("control", "pending")
            if f"scaffold.{kind}" in state
        }
        if accepted in controls:
            state.update({"scaffold.control": controls[accepted], "scaffold.control_round": np.array(accepted)})
        return not accepted or accepted in controls

    def correct(self, gradient: Vectors, w: Vectors, held: Mapping[str, Vectors]) -> None:
        gradient[:, : held["correction"].shape[1]] += held["correction"]

    def keep(self, block: Block, trained: Trained) -> None:
        pending = block.start[:, block.shared] - trained.w[:, block.shared]
        pending /= trained.reach[:, None]
        block.store("scaffold.pending", pending - trained.held["correction"])
        for state in block.states:
            state["scaffold.pending_round"] = np.array(block.round + 1)
