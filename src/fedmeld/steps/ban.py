"""Acting on the evidence that the server gathers against clients."""

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.steps.base import ClientName, Context, Filter

BANNED = "it is banned"


class Ban(Filter):
    """Leave out each client against whom `Server.suspects` holds strong evidence, until `Server.lift`.

    Put it before the other filters. It never bans those in `spare`, nor half of the clients, nor anyone for silence
    or rejected updates. Where the round would be too small without a banned client, that one counts as a zero
    delta of the least weight. No pass.
    """

    spare: tuple[ClientName, ...] = ()

    needs_names = needs_base = True

    def lost_in_one_merge(self) -> str | None:
        return "its evidence"

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        banned = [name for name in cohort.names if name in context.convicted and name not in self.spare]
        reasons = {name: f"{BANNED}: {context.convicted[name]}" for name in banned[: context.droppable]}
        cohort = context.reject(cohort, reasons)
        if len(reasons) == len(banned):
            return cohort
        counts = np.array([name not in banned for name in cohort.names])
        least = min(cohort.weights[counts & (cohort.weights > 0)].tolist(), default=1.0)
        return cohort.scaled(counts).reweighted(np.where(counts, cohort.weights, least))
