"""Every registered step keeps the contract, and so can a user's own."""

import numpy as np
import pytest

import fedmeld as fm
from fedmeld import testing
from fedmeld.steps.base import STEPS

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")

ARGUMENTS = {
    "uniform": "8",
    "poisson": "0.8",
    "highest_quality": "8, {'3': 2}",
    "highest_loss": "8",
    "personal": "['b']",
    "quality": "{'3': 2}",
    "cap_weights": "0.12",
    "monna": "trusted='0'",
    "dp_sgd": "1",
    "centered_clipping": "0.3, 2",
    "private_mean": "0.5, quantile=0.5, insecure_noise_seed=1",
}
NAMES = {step.name for step in STEPS.kinds() if step.__module__.startswith("fedmeld.")}
STRATEGIES = [f"{name}({ARGUMENTS.get(name, '')})" for name in sorted(NAMES)] + [
    "robust, yogi(decay=0.9)",
    "poisson(0.7), clip(0.4), gate, private_mean(0.5, insecure_noise_seed=1), adam",
]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_our_steps_keep_the_contract(strategy):
    testing.check_step(strategy)


RESUME = """
import sys, warnings, fedmeld as fm
from fedmeld import testing
warnings.simplefilter("ignore")
for folder in sys.argv[1:]:
    server = fm.Server.load(folder, **testing.CALLABLES)
    for _ in range(3):
        server.step(testing.honest_updates(server)[::-1])
"""


@pytest.mark.slow
def test_every_step_resumes_in_a_new_process_with_the_same_bits(python, tmp_path):
    servers = {tmp_path / str(k): testing.new_server(fm.Strategy(text)) for k, text in enumerate(STRATEGIES)}
    for folder, server in servers.items():
        for round in range(6):
            if round == 3:
                server.save(folder)
            server.step(testing.honest_updates(server))
    python(RESUME, *servers)
    for folder, server in servers.items():
        resumed = fm.Server.load(folder)
        assert [a.tobytes() for a in resumed.model.values()] == [a.tobytes() for a in server.model.values()], server
        assert (len(resumed.history), resumed.epsilon()) == (6, server.epsilon())


class Forgetful(fm.Rule):
    def combine(self, cohort, context):
        return cohort.mean(np.random.default_rng().random(len(cohort)))


class Boastful(fm.Rule):
    f: fm.Faulty = 2

    def combine(self, cohort, context):
        return cohort.matrix().mean(axis=0)


class NotPerClient(fm.Filter):
    per_client = True

    def apply(self, cohort, context):
        return cohort.scaled(cohort.norms() / (cohort.norms().max() or 1))


class NotElementwise(fm.Optimizer):
    elementwise = True

    def direction(self, delta, state, round):
        return delta / (np.linalg.norm(delta) + 1)


@pytest.mark.parametrize(
    ("step", "promise"),
    [
        (Forgetful(), "same bits"),
        (Boastful(), "report.f"),
        (NotPerClient(), "generator"),
        (NotElementwise(), "elementwise"),
    ],
)
def test_the_checks_catch_broken_steps(step, promise):
    with pytest.raises(AssertionError, match=promise):
        testing.check_step(step)


def test_a_users_step_cannot_take_a_name_of_ours():
    with pytest.raises(fm.StrategyError, match="is taken in fedmeld"):

        class Median(fm.Rule):
            def combine(self, cohort, context):
                return cohort.mean()


def test_a_users_step_works_on_the_command_line(fedmeld, tmp_path):
    (tmp_path / "my_steps.py").write_text(
        "import fedmeld as fm\n"
        "class Highest(fm.Rule):\n"
        "    plus: float = 0\n"
        "    def combine(self, cohort, context): return cohort.matrix().max(axis=0) + self.plus\n"
    )
    for value in (1.0, 5.0, np.nan):
        np.save(f"{value}.npy", [value])
    fedmeld("aggregate", "1.0.npy", "5.0.npy", "nan.npy", "-o", "out.npy", "--import", "my_steps", "-s", "highest(2)")
    assert np.load("out.npy") == [7]
