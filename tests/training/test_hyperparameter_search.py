import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.files import storage
from ppap_framework.testing import MixturePrior
from ppap_framework.training import job
from ppap_framework.training.hyperparameter_search import HyperparameterSearch


def test_resumed_job_keeps_the_dataset_size_of_its_checkpoints(cache, monkeypatch):
    """Pilot runs on a GPU are not deterministic, so a second search may select another size."""
    sizes, settings = iter([8, 16]), {"data": {"images": None, "budget": 16}}
    monkeypatch.setattr(HyperparameterSearch, "select_dataset_size", lambda _: next(sizes))

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "score_expert", raise_interrupt)
        toys.train_minimal(**settings)
    assert toys.train_minimal(**settings).manifest.images == 8


def test_lora_on_cpu_uses_the_whole_budget_without_pilot_runs(cache, monkeypatch):
    monkeypatch.setattr(HyperparameterSearch, "select_dataset_size", lambda _: pytest.fail("The search ran."))
    assert toys.train(kind="lora", data={"images": None, "budget": 16}).manifest.images == 16


def test_dataset_stops_growing_when_doubling_has_no_effect(cache):
    data = {"images": None, "budget": 2048, "held_out": 64}
    experts = toys.train(data=data)
    shards = [storage.load_tensors(path, "samples")["samples"] for path in cache.glob("sets/*/images/*")]
    assert sum(map(len, shards)) == experts.manifest.images < 2048
    targets = torch.arange(60) % 6
    components = toys.find_nearest_component(ppap.sample(experts, targets.tolist()).images)
    assert (components == targets).float().mean() > 0.8
    assert toys.train(data=data).manifest == experts.manifest


def test_later_layer_is_selected_only_if_it_lowers_the_loss(tmp_path):
    class TwoLayerDenoiser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.zeros, self.mixture = torch.nn.Identity(), MixturePrior(8).denoiser
            self.spread = self.mixture.spread

        def forward(self, x, log_snr):
            self.zeros(0 * x)
            return self.mixture(x, log_snr)

    def select_layers(*taps):
        prior = MixturePrior(8)
        prior.denoiser, prior.taps = TwoLayerDenoiser(), taps
        toys.train(prior=prior, out=tmp_path, overwrite=True)
        return list(ppap.load(tmp_path, backbone=toys.create_classifier(), prior=prior).manifest.taps)

    assert select_layers("mixture.features", "zeros") == ["mixture.features"]
    assert select_layers("zeros", "mixture.features") == ["zeros", "mixture.features"]
