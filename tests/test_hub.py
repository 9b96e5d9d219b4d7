"""Real models from the hub, with the smallest recipe that shows an effect."""

import pytest
from huggingface_hub import hf_hub_download

import ppap_framework as ppap
import toys
from ppap_framework.models import loading
from ppap_framework.testing import MixturePrior


@pytest.mark.hub
def test_guidance_lowers_the_loss_on_real_models(cache):
    """Samples are paired by seed, so the margin is in standard errors and holds in any precision."""
    experts = ppap.train(
        data={"images": 160, "steps": 6},
        backbone_size=128,
        guidance={"cap": 0.3},
        training={"calibrate": False},
    )
    targets = ["ship", "dog", "automobile", "bird"] * 5
    guided, unguided = (ppap.sample(experts, targets, strength=s, steps=10).losses[0] for s in (1, 0))
    gain = unguided - guided
    print(f"gain {gain.mean():.2f}, {gain.mean() / gain.std() * len(gain) ** 0.5:.1f} standard errors")
    assert gain.mean() > 3 * gain.std() / len(gain) ** 0.5 and guided.mean() < 0.6 * unguided.mean()
    assert "@" in experts.manifest.prior.reference


@pytest.mark.hub
def test_depth_runs_with_its_default_backbone(cache):
    reference = loading.load_task("depth", {}).default_backbone()
    try:
        hf_hub_download(reference.removeprefix("hf:"), "config.json")
    except OSError as error:
        pytest.skip(f"Cannot download {reference}: {error}")
    result = ppap.run(task="depth", prior=MixturePrior(16), n=2, backbone_size=56, **toys.MINIMAL_SETTINGS)
    assert result.images.shape == (2, 3, 16, 16) and result.images.isfinite().all()
    assert all(-1 <= row["agreement"] <= 1 for row in result.metadata)
