"""`simulate`: taking a simulation through its rounds, with evaluations, checkpoints and resuming."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.checkpoints.folder import rounds_in
from fedmeld.client import ledger
from fedmeld.data.reading import read_source
from fedmeld.errors import BudgetError, CheckpointError, DivergedError, RoundError, warn
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.progress import progress_bar
from fedmeld.simulation.command import command_for
from fedmeld.simulation.result import Run
from fedmeld.simulation.resuming import COMPILER, settings_of, take_up
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Replies, Simulation
from fedmeld.simulation.store import StateLog, write_description
from fedmeld.steps.base import State

_MOST_SKIPPED = 50
_BLOWN_UP = 20
"""A loss this many times the first model's has diverged, though it is still finite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a simulation. `run` holds the finished rounds, and `save(folder)` makes them resumable."""

    def __init__(self, run: Run, save: Callable[[str | os.PathLike[str]], None]) -> None:
        super().__init__(f"after round {run.server.round}; this exception's `run` holds the finished rounds")
        self.run, self.save = run, save


def simulate(
    data: Any = "digits",
    *,
    checkpoints: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Run federated training on one machine, through a real `Server`.

    Args:
        data: A built-in name, paths of tables or IDX files, (features, labels), a torch dataset, or
            a list or dict with one of the last two for each client.
        checkpoints: A folder in which to save every round.
        resume: Go on with the run in that folder, if there is one. Only `rounds` may differ.
        progress: Show a bar with the time left, on a terminal or in a notebook.
        settings: clients, partition, model, strategy, attack, rounds, lr and the rest. docs/simulation.md has all.
    """
    run = run_setup(Setup(data=data, **settings), checkpoints, resume, progress)
    if run.diverged or run.stopped:
        warn(f"The run {run.diverged or run.stopped}")
    return run


def run_setup(
    setup: Setup,
    checkpoints: str | os.PathLike[str] | None,
    resume: bool,
    progress: bool,
    imports: Sequence[str] = (),
) -> Run:
    if resume and checkpoints is None:
        raise CheckpointError("To resume, give the folder of the checkpoints.")
    simulation = Simulation(setup.model_copy(update={"data": read_source(setup)}))
    with progress_bar("Rounds", enabled=progress) as advance:
        return Runner(
            simulation, None if checkpoints is None else Path(checkpoints), resume, command_for(setup, imports)
        ).run(advance)


class Runner:
    def __init__(
        self, simulation: Simulation, folder: Path | None = None, resume: bool = False, command: str | None = None
    ) -> None:
        self.simulation, self.setup, self.command = simulation, simulation.setup, command
        self.log = StateLog(folder) if folder and simulation.keeps_state else None
        self.scores: dict[str, dict[str, float]] = {}
        """The last evaluation."""
        self._evaluated, self._skipped = -1, 0
        self._unsaved = set[int]()
        self._staged: tuple[int, dict[int, State]] | None = None
        if folder and rounds_in(folder):
            if not resume:
                raise CheckpointError(f"{folder} already holds a run. Resume it, or choose another folder.")
            take_up(simulation, folder)
            simulation.clients.states = self.log.read(simulation.server.round) if self.log else {}
        else:
            if folder:  # first, so that a round is never there without it
                self._describe(folder)
            simulation.server = simulation.new_server(checkpoints=folder)
        self.server = simulation.server

    def run(self, advance: Callable[[int, int], None] = lambda *_: None) -> Run:
        # Rejections are in the history. Without a handler, logging would print each one.
        logger, quiet = logging.getLogger("fedmeld"), logging.NullHandler()
        logger.addHandler(quiet)
        try:
            with np.errstate(all="ignore"), single_blas_thread():
                return self._rounds(advance)
        except KeyboardInterrupt:
            self._commit()
            raise Interrupted(self._result(stopped="was interrupted."), self.save) from None
        finally:
            logger.removeHandler(quiet)
            self.server.close()

    def save(self, place: str | os.PathLike[str]) -> None:
        folder = Path(place)
        self.server.save(folder)  # first, since it refuses a folder that holds another run
        self._describe(folder)
        if self.simulation.keeps_state:
            StateLog(folder).write(self.server.round, self.simulation.clients.states)

    def _rounds(self, advance: Callable[[int, int], None]) -> Run:
        setup, server, simulation = self.setup, self.server, self.simulation
        initial = simulation.model.vector(simulation.model.initial)
        first_loss = simulation.evaluator.scores(initial, simulation.data.test, []).get("loss")
        while True:
            advance(server.round, setup.rounds)
            last = server.round >= setup.rounds
            if last or (server.round and server.round % (setup.eval_every or 1) == 0):
                self._evaluate()
                loss = self.scores["evaluation"].get("loss", math.inf)
                if first_loss and (math.isinf(loss) or (last and loss > _BLOWN_UP * abs(first_loss))):
                    return self._diverged(f"its loss went from {first_loss:.3g} to {loss:.3g}")
            if last:
                return self._result()
            if ending := self._round():
                return ending

    def _round(self) -> Run | None:
        """Gives the run if it must end. A round in which too few reply, or too few pass, changes nothing."""
        try:
            replies = self.simulation.replies()
            if not replies.healthy:
                return self._diverged("every honest client's model overflowed")
            self._step(replies)
            self._skipped = 0
        except BudgetError as error:
            return self._stopped(error)
        except DivergedError:
            self._discard()
            return self._diverged("the new model would overflow")
        except RoundError as error:
            self._discard()
            self._skipped += 1
            by_chance = self.setup.dropouts or self.simulation.strategy.sampler or self.simulation.callables()
            hopeless = self._skipped >= _MOST_SKIPPED or not by_chance
            if self._skipped > self.server.round and (hopeless or self._skipped == self.setup.rounds):
                raise  # no round has ever counted
            if hopeless:
                return self._stopped(error)
            self.server.skip(str(error))
        return None

    def _step(self, replies: Replies) -> None:
        changed = {client: self.simulation.clients.states[client] for client in self._unsaved} | replies.states
        if self.log:
            self.log.write(self.server.round + 1, changed)
        self._staged = self.server.round + 1, changed
        self.server.step(replies.updates)
        self._commit()

    def _commit(self) -> None:
        """The clients' states follow the server, wherever Ctrl-C may have struck."""
        if self._staged and self._staged[0] == self.server.round:
            self.simulation.clients.states |= self._staged[1]
            self._unsaved.clear()
            if self.log:
                self.log.commit(*self._staged)
        self._staged = None

    def _discard(self) -> None:
        """The clients' new states go with a failed round, but what their updates spent of privacy stays spent."""
        for client, state in self._staged[1].items() if self._staged else ():
            if ledger.KEY in state:
                ledger.merge(self.simulation.clients.states.setdefault(client, {}), state)
                self._unsaved.add(client)
        self._staged = None

    def _evaluate(self) -> None:
        if self._evaluated != self.server.round:
            self.scores, self._evaluated = self.simulation.evaluation(), self.server.round
            if self.server.round:
                self.server.annotate(**self.scores)

    def _diverged(self, sign: str) -> Run:
        self._evaluate()
        cause = self.simulation.likely_cause()
        return self._result(diverged=f"diverged by round {self.server.round}: {sign}. The likely cause is {cause}.")

    def _stopped(self, error: RoundError) -> Run:
        self._evaluate()
        return self._result(stopped=f"stopped after round {self.server.round}. {error}")

    def _result(self, diverged: str | None = None, stopped: str | None = None) -> Run:
        simulation = self.simulation
        attackers = [simulation.data.names[client] for client in sorted(simulation.attackers)]
        final = self.scores.get("evaluation", {}) | simulation.clients.would_be_cost()
        return Run(self.server, simulation.evaluator.name, final, attackers, diverged, stopped)

    def _describe(self, folder: Path) -> None:
        data, simulation = self.simulation.data, self.simulation
        description: dict[str, Any] = {
            "settings": settings_of(simulation),
            "compiler": COMPILER,
            "command": self.command,
            "metric": simulation.evaluator.name,
        }
        description |= {"classes": list(data.classes), "label_mix": data.label_mix()}
        description |= {"attackers": [data.names[client] for client in sorted(simulation.attackers)]}
        folder.mkdir(parents=True, exist_ok=True)
        write_description(folder, description)
