"""The contracts between the runner and its plugins. Most plugins need no other import."""

from runner_strategies.adapters import LayerAdapters, LowRank
from runner_strategies.attention import CacheAccess, CacheLayer, CacheReader, CacheWriter, MetadataSlot
from runner_strategies.backend import Backend, Packing
from runner_strategies.batch import Batch, ModelInputs, ModelOutput, Phase, Sequences, Share
from runner_strategies.cache_formats import CacheEncoding, CacheFormat, CachePart, CacheSite, QuantizedCache
from runner_strategies.dispatch import kernel, operation
from runner_strategies.engine import EngineTraits, GraphMode, ModelTraits, Speculation
from runner_strategies.errors import Refusal
from runner_strategies.experts import DeviceAllToAll, Dispatcher, ExpertSite
from runner_strategies.formats import StoredTensor, WeightFormat, WeightScheme, common_scheme, stored_names
from runner_strategies.graphs import CapturedGraph
from runner_strategies.hooks import hookimpl, skippable
from runner_strategies.lengths import Ints, Lengths, starts_of
from runner_strategies.loading import AUXILIARY, DraftModule, DraftPass, Loader, VllmAdapter
from runner_strategies.model_proposer import ModelProposer, ModelProposerOptions
from runner_strategies.operands import (
    Activation,
    Choice,
    ExpertMLP,
    KVCache,
    LatentAdapters,
    LatentProlog,
    Norm,
    Partial,
    Rotary,
    Routing,
    Scoring,
)
from runner_strategies.pending import Pending
from runner_strategies.platform import DevicePlatform
from runner_strategies.plugin import Plugin
from runner_strategies.ranks import Communicator, Group, Layout, Ranks, Transport
from runner_strategies.recurrence import Convolution, DeltaGates, GatedNorm, StateSlots, StateSpace
from runner_strategies.rounding import InputQuantization, InputTransform
from runner_strategies.runtime import DeviceGraph, DeviceMemory, GraphPool
from runner_strategies.sampling import HostChoice, SampledRows, TokenPenalties
from runner_strategies.sites import Attention, HeadSite, IndexerSite, LatentSite, LatentSizes
from runner_strategies.speculation import Drafter, Drafts, Proposer, ProposerOptions, Verified
from runner_strategies.state_sites import DeltaSite, StateSite, StateSpaceSite
from runner_strategies.weights import AnyWeight, Origin, PackedWeight, Prepare, Weight
from runner_strategies.worker import WorkerAccess, WorkerExtension

__all__ = [
    "AUXILIARY",
    "Activation",
    "AnyWeight",
    "Attention",
    "Backend",
    "Batch",
    "CacheAccess",
    "CacheEncoding",
    "CacheFormat",
    "CacheLayer",
    "CachePart",
    "CacheReader",
    "CacheSite",
    "CacheWriter",
    "CapturedGraph",
    "Choice",
    "Communicator",
    "Convolution",
    "DeltaGates",
    "DeltaSite",
    "DeviceAllToAll",
    "DeviceGraph",
    "DeviceMemory",
    "DevicePlatform",
    "Dispatcher",
    "DraftModule",
    "DraftPass",
    "Drafter",
    "Drafts",
    "EngineTraits",
    "ExpertMLP",
    "ExpertSite",
    "GatedNorm",
    "GraphMode",
    "GraphPool",
    "Group",
    "HeadSite",
    "HostChoice",
    "IndexerSite",
    "InputQuantization",
    "InputTransform",
    "Ints",
    "KVCache",
    "LatentAdapters",
    "LatentProlog",
    "LatentSite",
    "LatentSizes",
    "LayerAdapters",
    "Layout",
    "Lengths",
    "Loader",
    "LowRank",
    "MetadataSlot",
    "ModelInputs",
    "ModelOutput",
    "ModelProposer",
    "ModelProposerOptions",
    "ModelTraits",
    "Norm",
    "Origin",
    "PackedWeight",
    "Packing",
    "Partial",
    "Pending",
    "Phase",
    "Plugin",
    "Prepare",
    "Proposer",
    "ProposerOptions",
    "QuantizedCache",
    "Ranks",
    "Refusal",
    "Rotary",
    "Routing",
    "SampledRows",
    "Scoring",
    "Sequences",
    "Share",
    "Speculation",
    "StateSite",
    "StateSlots",
    "StateSpace",
    "StateSpaceSite",
    "StoredTensor",
    "TokenPenalties",
    "Transport",
    "Verified",
    "VllmAdapter",
    "Weight",
    "WeightFormat",
    "WeightScheme",
    "WorkerAccess",
    "WorkerExtension",
    "common_scheme",
    "hookimpl",
    "kernel",
    "operation",
    "skippable",
    "starts_of",
    "stored_names",
]
