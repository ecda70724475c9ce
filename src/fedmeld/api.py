"""The public names, which `fedmeld` gives out on first use."""

from fedmeld.checkpoints.keep import Keep
from fedmeld.client.client import Client
from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.comparison.comparison import Comparison, compare
from fedmeld.errors import (
    BudgetError,
    CheckpointError,
    DataError,
    FedmeldError,
    FedmeldWarning,
    InvalidValueError,
    ModelError,
    RoundError,
    StrategyError,
)
from fedmeld.merge import aggregate
from fedmeld.round.evidence import Suspect
from fedmeld.round.instructions import Instructions
from fedmeld.round.release import Report
from fedmeld.round.update import Update
from fedmeld.server.server import Proposal, Server
from fedmeld.simulation.attacks import Attack
from fedmeld.simulation.result import Run
from fedmeld.simulation.running import simulate
from fedmeld.steps.averages import Mean
from fedmeld.steps.backdoors import RLR, ConformingMean, Flame, FoolsGold
from fedmeld.steps.ban import Ban
from fedmeld.steps.base import Context, Extra, Faulty, Filter, Optimizer, Rule, Sampler, Step
from fedmeld.steps.clients import ClientAlgorithm, ClientMomentum, FedNova, FedProx, Scaffold
from fedmeld.steps.clipping import ARC, CGE, AnchoredMean, CenteredClipping, Clip, Equalise, FLTrust
from fedmeld.steps.coordinate import MeaMed, Median, TrimmedMean
from fedmeld.steps.distance import MDA, Bulyan, GeometricMedian, Krum, MoNNA, MultiKrum
from fedmeld.steps.dp_sgd import DPSGD
from fedmeld.steps.mixing import NNM, Bucketing
from fedmeld.steps.optimizers import SGD, Adagrad, Adam, Momentum, Yogi
from fedmeld.steps.personal import Ditto, FineTune, PerFedAvg, Personal
from fedmeld.steps.privacy import PrivateMean
from fedmeld.steps.sampling import HighestLoss, HighestQuality, Poisson, Uniform
from fedmeld.steps.screening import ScreenedMean
from fedmeld.steps.spectral import CAF, SMEA
from fedmeld.steps.weighting import Attention, CapWeights, Gate, Quality
from fedmeld.strategy import Strategy

__all__ = [
    "ARC", "CAF", "CGE", "DPSGD", "MDA", "NNM", "RLR", "SGD", "SMEA", "Adagrad", "Adam", "AnchoredMean", "Attack",
    "Attention", "Ban", "Bucketing", "BudgetError", "Bulyan", "CapWeights", "CenteredClipping", "CheckpointError",
    "Client", "ClientAlgorithm", "ClientMomentum", "Clip", "Cohort", "Comparison", "ConformingMean", "Context",
    "DataError", "Ditto", "Equalise", "Extra", "FLTrust", "Faulty", "FedNova", "FedProx", "FedmeldError",
    "FedmeldWarning", "Filter", "FineTune", "Flame", "FoolsGold", "Gate", "GeometricMedian", "HighestLoss",
    "HighestQuality", "Instructions", "InvalidValueError", "Keep", "Krum", "MeaMed", "Mean", "Median", "MoNNA",
    "ModelError", "Momentum", "MultiKrum", "Optimizer", "PerFedAvg", "Personal", "Point", "Poisson", "PrivateMean",
    "Proposal", "Quality", "Report", "RoundError", "Rule", "Run", "Sampler", "Scaffold", "ScreenedMean", "Server",
    "Step", "Strategy", "StrategyError", "Suspect", "TrimmedMean", "Uniform", "Update", "Yogi", "aggregate",
    "compare", "simulate",
]  # fmt: skip
