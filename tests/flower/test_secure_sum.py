"""A private mean under Flower's own SecAgg+."""

import copy
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import audit
import federation  # noqa: F401 (it lets Flower make messages)
import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.client.mod import secaggplus_mod as flowers_mod
from isolation import needs_ray, run_isolated
from secure_app import client_app, push_or_drop_out, serve

import fedmeld as fm
from fedmeld.flower import mods

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")


class Grid:
    """Sites in this process."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, apps):
        self.sites = {
            k + 1: (app, Context(1, k + 1, {"partition-id": k}, RecordDict(), {})) for k, app in enumerate(apps)
        }

    def get_node_ids(self):
        return list(self.sites)

    def send_and_receive(self, messages, timeout=None):
        return list(map(self._answer, map(copy.deepcopy, messages)))

    def _answer(self, message):
        app, context = self.sites[message.metadata.dst_node_id]
        try:
            return app(message, context)
        except Exception as error:
            logging.getLogger(__name__).error(error)
            return Message(Error(2, repr(error)), reply_to=message)


def run(text, apps, initial=None, rounds=1, **options):
    context = Context(1, 0, {}, RecordDict(), {})
    return serve(Grid(apps), context, text, initial or [np.zeros(4)], len(apps), rounds, **options)


@pytest.mark.parametrize("workflow", [{}, {"clipping_range": 0.01, "max_weight": 0.3}])
def test_sites_clip_weigh_equally_and_a_dropout_counts_as_zero(workflow):
    initial = [np.full(4, 30, np.float32), np.array(7), np.ones(2, np.float32)]
    apps = [client_app(lambda site, model: [*push_or_drop_out(site, model)[:2], model[2] * 1e6])] * 5
    model = run("private_mean(2, 0)", apps, initial, workflow=workflow, frozen=[2]).model
    np.testing.assert_allclose(model[0], 30 + np.array([0.1, 1, 2, 2]) / 5, atol=1e-5)
    assert (model[0].dtype, model[1], model[2].tolist()) == (np.float32, 7, [1, 1])


def test_rounding_cannot_lengthen_a_delta_beyond_the_clip_and_nan_counts_as_zero():
    apps = [client_app(lambda site, model: [model[0] + [9, 0, np.nan][site]])] * 3
    model = run("private_mean(1, 0)", apps, [np.zeros(2500)], workflow={"quantization_range": 256}).model
    assert 0.6 < 3 * np.linalg.norm(model[0]) <= 1


def test_without_privacy_the_mod_is_flowers():
    apps = [client_app(lambda site, model: [model[0] + site])] * 3
    np.testing.assert_allclose(run("mean", apps).model[0], (91 + 2 * 181) / 273, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "unmodded", "cause"),
    [
        ("private_mean(1)", 1, "fedmeld.flower.mods"),
        ("private_mean(1)", 3, "fedmeld.flower.mods"),
        ("private_mean(1, quantile=0.5)", 0, "quantile"),
        ("poisson(0.9999999), private_mean(1)", 0, "Use uniform"),
        ("clip(1), private_mean(1)", 0, "each client's own update"),
    ],
)
def test_what_cannot_be_established_is_refused(text, unmodded, cause, tmp_path):
    apps = [client_app(push_or_drop_out, flowers_mod)] * unmodded + [client_app(push_or_drop_out)] * (3 - unmodded)
    with pytest.raises(fm.StrategyError, match=cause):
        run(text, apps, checkpoints=tmp_path)
    assert fm.Server.load(tmp_path).epsilon() == 0


@pytest.mark.parametrize(
    ("workflow", "cause"),
    [
        ({"modulus_range": 2**24}, "would overflow"),
        ({"modulus_range": 2**40, "quantization_range": 2**31}, "would overflow"),
        ({"quantization_range": 7}, "swamp the clip"),
    ],
)
def test_a_site_refuses_a_quantiser_that_does_not_fit(workflow, cause, caplog):
    assert run("private_mean(1)", [client_app(push_or_drop_out)] * 4, workflow=workflow).epsilon() == 0
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("record", "key", "value", "odd"),
    [("fitres.num_examples", "num_examples", 7, 1), ("fitres.metrics", "fedmeld.clipped", 0.0, 3)],
)
def test_sites_that_claim_other_weights_or_no_scale_are_refused(record, key, value, odd):
    def misreporting(message, context, call_next):
        reply = mods.secaggplus_mod(message, context, call_next)
        if record in reply.content:
            reply.content[record][key] = value
        return reply

    apps = [client_app(push_or_drop_out, misreporting)] * odd + [client_app(push_or_drop_out)] * (3 - odd)
    with pytest.raises(fm.StrategyError, match="equal weights"):
        run("private_mean(1)", apps)


def test_a_model_that_is_not_finite_is_sent_as_zeros():
    assert mods._clipped([np.array([1, np.nan])], [np.zeros(2)], [0], 1)[0].tolist() == [0, 0]


def test_the_bound_leaves_room_for_a_step_of_rounding_in_every_value():
    settings = {"target_range": 40, "max_weight": 2, "sample_num": 3, "mod_range": 128, "clipping_range": 12}
    step = 2 * 3 / 40
    assert mods._fitted(3, 100, settings) == pytest.approx((2, 3 - 10 * step, 12 / 3))


@pytest.mark.parametrize("trained", [[np.zeros(1)], [np.zeros(4), np.zeros(4)]])
def test_a_site_with_another_model_drops_out(trained, caplog):
    apps = [client_app(lambda site, model: [model[0] + 0.3] if site else trained)] * 3
    np.testing.assert_allclose(run("private_mean(1, 0)", apps).model[0], 0.2, atol=1e-5)
    assert "other tensors or shapes" in caplog.text


def test_a_sum_that_holds_an_ineligible_site_is_not_released(tmp_path):
    """After a restart the sites are chosen by their ids, and known only when they reply."""
    text, apps = "private_mean(1, noise='blt', rounds=9, min_separation=5)", [client_app(push_or_drop_out)] * 3
    first = run(text, apps, checkpoints=tmp_path).model
    server = run(text, apps, rounds=2, checkpoints=tmp_path, resume=True)
    assert (server.model[0].tolist(), "skipped" in server.last_record) == (first[0].tolist(), True)


@pytest.mark.slow
def test_canaries_stay_under_the_claim_until_the_noise_is_weakened(monkeypatch):
    def measured(weakened_by):
        audit.rig(monkeypatch, weakened_by)
        models = []

        def train(site, model):
            models.extend(model if site == 0 else ())
            return [model[0] + 100 * np.eye(60)[site]]

        workflow = {"num_shares": 3, "reconstruction_threshold": 2}
        run("private_mean(1, 1)", [client_app(train)] * 6, [np.zeros(60)], 11, workflow=workflow)
        sums = 6 * np.diff(models, axis=0)
        return audit.gaussian_mechanism(sums[:, :6].ravel(), sums[:, 6:].ravel(), 0.5)

    honest, weakened = measured(1), measured(3)
    claim = run("private_mean(1, 1)", [client_app(push_or_drop_out)] * 3).epsilon(audit.DELTA)
    print(f"SecAgg+: claimed {claim:.2f}, measured {honest:.2f}, weakened {weakened:.2f}")
    assert honest < claim < weakened


@needs_ray
@pytest.mark.slow
def test_a_real_simulation_with_a_dropout(tmp_path):
    log = run_isolated([sys.executable, Path(__file__).with_name("secure_app.py"), tmp_path], timeout=240)
    assert log.count("received 4 results") == 2, log[-6000:]
    server = fm.Server.load(tmp_path)
    moved, deviation = server.model[0] - 30, np.sqrt(2) * 0.002 * 2 / 5
    np.testing.assert_allclose(moved[:4], 2 * np.array([0.1, 1, 2, 2]) / 5, atol=6 * deviation)
    assert moved[4:].std() == pytest.approx(deviation, rel=0.03)
    assert server._now.ledger == {(0.002, 1): 2}
