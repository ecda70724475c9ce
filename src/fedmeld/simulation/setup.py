"""The settings of a simulated run: the same in Python, on the command line and in TOML."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from fedmeld.client.plan import Plan
from fedmeld.data.settings import DataSettings, Names
from fedmeld.specs.base import Count, setting

Share = Annotated[float, Field(ge=0, lt=1)]


_SINGULARS = {"strategies": "strategy", "attacks": "attack", "partitions": "partition"}
REPEATED = ("data", "test", "ignore", "categories", *_SINGULARS)
"""The settings whose flag may be given several times."""


def flag_of(name: str) -> str:
    return "--" + _SINGULARS.get(name, name).replace("_", "-")


class Experiment(DataSettings, Plan):
    """What a single run and a comparison have in common."""

    sample: int | float | None = setting(None, "The clients invited to each round: a count or a share.")
    dropouts: Share = setting(0.0, "The chance that an invited client does not reply.")
    stragglers: Annotated[float, Field(ge=0, le=1)] = setting(0.0, "The chance that it does only part of its work.")
    model: Any = setting("mlp", "linear, 'mlp(hidden=[64])', cnn, or module:factory for a torch module.")
    device: str = setting("cpu", "Where a torch module trains, such as cuda.")
    batch_size: Count = setting(10, "Rows in a local batch.")
    rounds: Count = setting(50, "Rounds in all.")
    metric: Any = setting(None, "accuracy, balanced_accuracy, auroc, f1 or rmse. By default it follows the labels.")
    better: Literal["higher", "lower"] | None = setting(None, "higher or lower, for a metric of your own.")
    eval_every: Count | None = setting(None, "Rounds between evaluations.")
    server_rows: Annotated[int, Field(ge=0)] | None = setting(
        None, "Rows that the server holds for gate, attention and fltrust. By default a tenth, at most 500."
    )
    attack_from: Count = setting(1, "The first round of the attack. Until then the attackers are honest.")
    attack_until: Count | None = setting(None, "The last round of the attack. After it they are honest again.")

    # Only from Python.
    loss: Callable[..., Any] | None = None
    train: Callable[..., Any] | None = None
    evaluate: Callable[..., Any] | None = None


class Setup(Experiment):
    name = "simulate"

    strategy: Any = setting("mean", "Steps, such as 'fedprox(mu=0.01), median'.")
    partition: Any = setting(None, "iid, 'dirichlet(alpha=0.3)', 'labels(k=2)', 'quantity(alpha=1)' or sites.")
    attack: Any = setting(None, "What the attackers do, such as alie.")
    attackers: Annotated[int, Field(ge=0)] | Names | None = setting(None, "How many attack. By default a fifth.")
    validation_share: Share = setting(0.0, "A share of the training rows to evaluate on as well.")
    seed: Annotated[int, Field(ge=0)] = setting(0, "For the partition, the first model and every draw.")
