"""The cache key of a prior, from its weights, its code and its samples."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from ..config import Solver
from ..contracts.prior import BasePrior
from ..files import cache, fingerprint
from ..files.images import Size
from ..hardware import Hardware, memoize_per_job
from ..models.sources import Source
from .runner import create_runner, decode_samples

MAX_STORED_PROBES = 4
_PROBE_OUTPUTS: dict[Hashable, list[Tensor]] = {}
"""The samples, their images and any other outputs of recent probes, by the state of the prior."""


@dataclass(frozen=True)
class PriorIdentity:
    source: Source
    images: Tensor
    """RGB images from a few steps on fixed noise. A teacher's outputs on them enter its cache key."""


def identify_prior(prior: BasePrior, hardware: Hardware, size: Size | None) -> PriorIdentity:
    key = ("prior identity", id(prior), hardware.device, hardware.precision, size)
    # Storing the prior with the result prevents reuse of its `id`.
    identity, _ = memoize_per_job(key, lambda: (_compute_identity(prior, hardware, size), prior))
    return identity


def _compute_identity(prior: BasePrior, hardware: Hardware, size: Size | None) -> PriorIdentity:
    networks = prior.networks()
    modules = [module for network in networks for module in network.modules()]
    hooks = [
        hook
        for module in modules
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]
    processors = [module.processor for module in modules if hasattr(module, "processor")]
    key = cache.compute_digest(
        fingerprint.hash_weights(*networks),
        fingerprint.hash_code(prior, prior.pipeline, *modules),
        [
            prior.clip,
            prior.variance_type,
            fingerprint.hash_content(prior.settings()),
            prior.schedule.table.tolist(),
        ],
    )
    runner = create_runner(prior, Solver(size=size), hardware)
    state = (
        key,
        fingerprint.hash_code(*hooks, *processors),
        runner.describe_runtime_state(),
        hardware.device,
        hardware.precision,
        size,
    )
    if state not in _PROBE_OUTPUTS:
        samples, other_outputs = runner.generate_probe()
        _PROBE_OUTPUTS[state] = [samples, decode_samples(prior, samples, hardware), *other_outputs]
        if len(_PROBE_OUTPUTS) > MAX_STORED_PROBES:
            del _PROBE_OUTPUTS[next(iter(_PROBE_OUTPUTS))]
    outputs = _PROBE_OUTPUTS[state]
    digest = cache.resolve_cache_key(key, outputs, hardware.tolerance)
    return PriorIdentity(Source.from_reference(prior.reference, digest), outputs[1].clone())
