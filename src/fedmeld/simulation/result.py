"""What a simulated run came to."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec

from fedmeld.checkpoints.history import Record
from fedmeld.models.containers import Model
from fedmeld.round.evidence import Suspect
from fedmeld.server.server import Server


@dataclass(frozen=True)
class Run:
    server: Server
    metric: str
    """The name of the chosen metric."""
    final: dict[str, float]
    """The last model's test scores: "loss", "accuracy", the metric, "clients_mean" and "clients_worst".

    With personal models also "personal", "personal_mean" and "personal_worst"; under a backdoor,
    "attack_success". The worst is the mean over the worst tenth of the honest clients. Under
    `private_mean`, "would_be_site_epsilon" is what the run would cost with secret noise.
    """
    attackers: list[str] = field(default_factory=list)
    diverged: str | None = None
    """If it diverged, when and the likely cause."""
    stopped: str | None = None
    """If it ended early for another reason, that reason."""

    def __post_init__(self) -> None:
        counted = self.server.strategy.privacy.delta and find_spec("dp_accounting")  # simulating needs no accountant
        if counted and math.isfinite(epsilon := self.server.would_be_epsilon()):
            object.__setattr__(self, "final", self.final | {"would_be_site_epsilon": epsilon})

    @property
    def history(self) -> list[Record]:
        """One record for each round. Those of evaluated rounds also hold the scores of `final`."""
        return [record | record.get("evaluation", {}) for record in self.server.history]

    @property
    def suspects(self) -> dict[str, Suspect]:
        """The clients against whom the server found evidence. It is not told who the attackers are."""
        return self.server.suspects

    @property
    def model(self) -> Model:
        return self.server.model

    @property
    def accuracy(self) -> float:
        """The final global model's test accuracy. NaN for regression."""
        return self.final.get("accuracy", float("nan"))

    @property
    def score(self) -> float:
        """The final value of the chosen metric: of the personal models, if the strategy makes any."""
        return self.final.get("personal", self.final.get(self.metric, float("nan")))

    def __repr__(self) -> str:
        trouble = f"; {self.diverged or self.stopped}" if self.diverged or self.stopped else ""
        return f"<Run of {self.server.strategy}: {self.metric} {self.score:.4g} at round {self.server.round}{trouble}>"
