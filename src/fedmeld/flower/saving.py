"""The presets of syft-flwr's users, for both interfaces. Given `save_path`, all write each round's model there."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmeld.checkpoints.folder import move_aside
from fedmeld.checkpoints.snapshot import now
from fedmeld.errors import CheckpointError, ModelError, StrategyError
from fedmeld.files.atomic import replacing
from fedmeld.files.models import write_model
from fedmeld.flower.blobs import decode
from fedmeld.flower.presets import Preset, trimming
from fedmeld.round.metrics import numeric
from fedmeld.steps.base import Step
from fedmeld.steps.optimizers import SGD
from fedmeld.steps.personal import Personal
from fedmeld.steps.privacy import PrivateMean
from fedmeld.steps.sampling import HighestQuality
from fedmeld.steps.weighting import Quality

_MODEL, _METADATA, _METRICS = "parameters_round_{}.safetensors", "metadata_round_{}.json", "metrics_history.json"


class FedAvgWithModelSaving(Preset):
    """The mean. Writes `parameters_round_{r}.safetensors` from round 0 on, with the keys `layer_0`, `layer_1`, ….

    Unless `checkpoints` says otherwise, the last two rounds are also kept in `save_path/checkpoints`, for `resume`.
    """

    quality_weights: dict[str, float]

    def __init__(self, save_path: str | os.PathLike[str] | None = None, *usual: Any, **more: Any) -> None:
        self.save_path = None if save_path is None else Path(save_path)
        self._evaluations: list[dict[str, Any]] = []
        self.metrics_history = self._evaluations
        """The clients' evaluation of each round. What a subclass assigns here is its own, and is left alone."""
        vars(self).setdefault("quality_weights", {})
        if self.save_path:
            self.save_path.mkdir(parents=True, exist_ok=True)
            if "checkpoints" not in more:
                more = {"checkpoints": self.save_path / "checkpoints", "keep": 2} | more
        super().__init__(*usual, **more)

    def _on_model(self, new_run: bool) -> None:
        if new_run:
            self._start_files()
        if self.save_path:
            self._save_global_model(self._run.round, self._from_blobs(self._run.model))

    def _start_files(self) -> None:
        """Files of rounds that this run has yet to do would be overwritten, or taken for its own."""
        done = self._run.resumed
        self._evaluations[:] = [
            record["metrics_history"]
            for record in (self._run.server.history if self._run.server and done else ())
            if "metrics_history" in record
        ]
        if self.save_path:
            folder = Path(self.save_path)
            old = [path for name in (_MODEL, _METADATA) for path in folder.glob(name.format("*"))]
            old = [
                path for path in old if (r := path.stem.rpartition("_")[2]).isdecimal() and (not done or int(r) > done)
            ]
            if old := old + ([] if done else list(folder.glob(_METRICS))):
                move_aside(folder, "previous", old)

    def _save_global_model(self, server_round: int, parameters: Any) -> None:
        """Write one round's `Parameters` or `ArrayRecord`. The tensors' own names go in the file's metadata."""
        if self.save_path:
            model, path = decode(self._to_blobs(parameters)), Path(self.save_path, _MODEL.format(server_round))
            layers = {f"layer_{place}": tensor for place, tensor in enumerate(model.tensors)}
            try:
                write_model(path, layers, {"names": json.dumps(model.names)})
            except ModelError as error:
                raise CheckpointError(f"{path}: {error}.") from error

    def _on_evaluation(self, entry: dict[str, Any]) -> None:
        metrics = entry["metrics"]
        entry["metrics"] = {name: value for name, value in metrics.items() if _is_json(value)} | numeric(metrics)
        with suppress(LookupError, TypeError):  # a subclass may have added the round itself
            if self._evaluations[-1]["round"] == entry["round"]:
                return
        self._evaluations.append(entry)
        if self._run.server and self._run.round:
            self._run.server.annotate(metrics_history=entry)


def _is_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False


def _plain(value: Any) -> Any:
    """A subclass's entries often hold NumPy or torch numbers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


class AdvancedCheckpointing(FedAvgWithModelSaving):
    """Also writes `metadata_round_{r}.json`, and the clients' evaluations to `metrics_history.json`."""

    def _save_global_model(self, server_round: int, parameters: Any) -> None:
        super()._save_global_model(server_round, parameters)
        size = sum(math.prod(tensor.shape) for tensor in decode(self._to_blobs(parameters)).tensors)
        self._write(_METADATA.format(server_round), {"round": server_round, "timestamp": now(), "num_parameters": size})

    def _start_files(self) -> None:
        super()._start_files()
        self._write_history()

    def _on_evaluation(self, entry: dict[str, Any]) -> None:
        super()._on_evaluation(entry)
        self._write_history()

    def _write_history(self) -> None:
        self._write(_METRICS, self.metrics_history or self._evaluations)

    def _write(self, name: str, content: object) -> None:
        if self.save_path:
            with replacing(Path(self.save_path, name)) as temporary:
                temporary.write_text(json.dumps(content, indent=2, default=_plain))


def _scores(given: Mapping[str, float] | None) -> dict[str, float]:
    try:
        return {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise StrategyError(f"quality_weights must map clients to scores, not be {given!r:.60}.") from None


class WeightedFedAvg(FedAvgWithModelSaving):
    """Each client's weight is its examples times its quality, which is 1 if it has none."""

    def __init__(self, quality_weights: Mapping[str, float] | None = None, *usual: Any, **more: Any) -> None:
        self.quality_weights = _scores(quality_weights)
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return Quality(scores=self.quality_weights)


class SelectiveFedAvg(FedAvgWithModelSaving):
    """Trains Flower's fraction of the clients, the best first. The share `explore` of the places is drawn by lot."""

    def __init__(
        self, quality_weights: Mapping[str, float] | None = None, *usual: Any, explore: float = 0.2, **more: Any
    ) -> None:
        self.quality_weights, self.explore = _scores(quality_weights), explore
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return HighestQuality(size=1.0, scores=self.quality_weights, explore=self.explore)


class DPFedAvg(FedAvgWithModelSaving):
    """Clips each client's delta to `clip_norm`, sums them and adds noise. The keywords are `PrivateMean`'s."""

    def __init__(
        self,
        noise_multiplier: float = 1.0,
        clip_norm: float | None = None,
        *usual: Any,
        delta: float = 1e-5,
        freeze_buffers: bool = False,
        release_metrics: bool = False,
        **more: Any,
    ) -> None:
        if clip_norm is None:
            raise StrategyError("DPFedAvg needs clip_norm, the longest delta that a client may contribute.")
        self.noise_multiplier, self.clip_norm = noise_multiplier, clip_norm
        self._privacy: dict[str, Any] = {
            "delta": delta,
            "freeze_buffers": freeze_buffers,
            "release_metrics": release_metrics,
        }
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return PrivateMean(clip=self.clip_norm, noise_multiplier=self.noise_multiplier, **self._privacy)


class RobustFedAvg(FedAvgWithModelSaving):
    """The mean of each coordinate without that share at each end, and without at least one if there are three."""

    def __init__(self, trimmed_mean_ratio: float = 0.2, *usual: Any, **more: Any) -> None:
        self.trimmed_mean_ratio = trimmed_mean_ratio
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return trimming(self.trimmed_mean_ratio)


class AdaptiveFedAvg(FedAvgWithModelSaving):
    """Moves by `initial_lr` times the mean delta in round 1, and by 0.95 of the last rate in each round after."""

    def __init__(self, initial_lr: float = 1.0, *usual: Any, **more: Any) -> None:
        self.initial_lr = initial_lr
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return SGD(lr=self.initial_lr, decay=0.95)


class PersonalizedFedAvg(FedAvgWithModelSaving):
    """These layers stay on the clients: a number of last layers, "norm", or a list of names or indices."""

    def __init__(self, personalization_layers: Any = 1, *usual: Any, **more: Any) -> None:
        self.personalization_layers = personalization_layers
        super().__init__(*usual, **more)

    def _steps(self) -> Step:
        return Personal(layers=self.personalization_layers)
