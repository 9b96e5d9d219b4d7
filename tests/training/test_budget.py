"""The sizes that `max_minutes` selects. Timings are replaced by constants, so the results are exact."""

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.config import Recipe
from ppap_framework.hardware import Hardware
from ppap_framework.job_setup import JobSetup
from ppap_framework.testing import MixturePrior
from ppap_framework.training import budget, costs, time_estimate
from ppap_framework.training.job import TrainingJob


class ResizableDepthModel(ppap.Backbone):
    size, depth_convention = 256, "inverse"

    def __init__(self):
        super().__init__()
        self.model = toys.create_convnet(1)

    def forward(self, rgb):
        return self.model(self.preprocess(rgb))


@pytest.fixture
def set_costs(monkeypatch):
    """A function that sets the seconds of a denoiser pass, a label, and an example at 64 pixels."""

    def set_seconds(denoiser, label=0.01, example=0.0005):
        def get_example_seconds(self, recipe):
            return example * ((recipe.lora.size or 256) / 64) ** 2 if recipe.kind == "lora" else example

        monkeypatch.setattr(costs.Costs, "pass_seconds", denoiser)
        monkeypatch.setattr(time_estimate, "get_pass_seconds", lambda _: denoiser)
        monkeypatch.setattr(costs.Costs, "label_seconds", label)
        monkeypatch.setattr(costs.Costs, "get_example_seconds", get_example_seconds)

    return set_seconds


def create_job(task="classifier", **settings):
    setup = JobSetup(task, MixturePrior(8), None, settings)
    backbone = toys.create_classifier() if task == "classifier" else ResizableDepthModel()
    return TrainingJob(task, backbone, setup.prior, *setup.prepare_prior())


def estimate_minutes(job):
    seconds = budget.estimate_search_seconds(job.costs, job.recipe, job.recipe.search)
    seconds += budget.estimate_training_seconds(job.costs, job.recipe)
    image_seconds = job.recipe.data.steps * job.costs.pass_seconds + job.costs.label_seconds
    return (seconds + len(job.builder.dataset) * image_seconds) / 60


@pytest.mark.parametrize("task, kind", [("classifier", "readout"), ("depth", "readout"), ("depth", "lora")])
@pytest.mark.parametrize("max_minutes", [5, 10, 30])
def test_plan_fills_the_budget_without_exceeding_it(set_costs, task, kind, max_minutes):
    set_costs(denoiser=0.06, example=0.02 if kind == "lora" else 0.0005)
    assert 0.8 < estimate_minutes(create_job(task, kind=kind, max_minutes=max_minutes)) / max_minutes <= 1


def test_faster_device_gets_more_images_trials_and_sampling_steps(set_costs):
    set_costs(denoiser=0.08)
    slow = create_job().recipe
    set_costs(denoiser=0.0002, label=0.00001)
    fast = create_job().recipe
    assert fast.data.budget > 4 * slow.data.budget and fast.sampling.steps > slow.sampling.steps
    assert fast.search.trials > slow.search.trials == 1 and fast.search.images > slow.search.images


@pytest.mark.parametrize("label_seconds, expected", [(0.004, True), (0.04, False)])
def test_feedback_is_searched_only_for_a_cheap_teacher(set_costs, label_seconds, expected):
    set_costs(denoiser=0.08, label=label_seconds)
    assert create_job().recipe.search.feedback == expected


@pytest.mark.parametrize(
    "example_seconds, size, batch_size", [(0.03, 64, 16), (0.0005, 128, 64), (0.00001, None, 64)]
)
def test_lora_resolution_and_batch_follow_the_budget(set_costs, example_seconds, size, batch_size):
    set_costs(denoiser=0.005, example=example_seconds)
    recipe = create_job("depth", kind="lora").recipe
    assert (recipe.lora.size, recipe.training.batch_size) == (size, batch_size)


def test_function_teacher_is_called_a_bounded_number_of_times(set_costs):
    set_costs(denoiser=0.0001, label=0.0001)
    setup = JobSetup("reward", MixturePrior(8), None, {})
    recipe = TrainingJob("reward", lambda image: image.entropy(), setup.prior, *setup.prepare_prior()).recipe
    assert recipe.data.budget + (1 + recipe.search.trials) * recipe.search.images < 1400


def test_explicit_sizes_are_kept(set_costs):
    set_costs(denoiser=0.005, example=0.03)
    settings = {"training": {"steps": 7}, "lora": {"size": None}, "sampling": {"steps": 5}}
    recipe = create_job("depth", kind="lora", data={"budget": 64}, **settings).recipe
    assert (recipe.training.steps, recipe.lora.size, recipe.sampling.steps) == (7, None, 5)
    assert recipe.data.budget == 64 and recipe.search.steps > 5


def test_recorded_recipe_gives_the_same_job_on_a_device_of_another_speed(set_costs):
    set_costs(denoiser=0.08, example=0.03)
    job = create_job("depth", kind="lora")
    set_costs(denoiser=0.001, example=0.0001)
    assert create_job("depth", kind="lora").experts.manifest.id != job.experts.manifest.id
    repeated = create_job("depth", **job.experts.recipe.model_dump())
    assert repeated.experts.manifest.id == job.experts.manifest.id


def test_timings_are_measured_once(cache, monkeypatch):
    expected = create_job(max_minutes=0.1).recipe
    monkeypatch.setattr(costs, "measure_seconds", lambda _: pytest.fail("A timing was repeated."))
    assert create_job(max_minutes=0.1).recipe == expected


def test_budget_below_the_minimum_sizes_causes_a_warning(set_costs, cache):
    set_costs(denoiser=1.0)
    with pytest.warns(ppap.PPAPWarning, match="over max_minutes = 1"):
        experts = toys.train_minimal(max_minutes=1, data={"images": None})
    assert experts.recipe.data.budget == budget.MIN_IMAGES


@pytest.mark.parametrize("side, batch_size, shard", [(32, 128, 128), (512, 4, 32), (2048, 1, 32)])
def test_accelerator_batch_follows_the_image_size(side, batch_size, shard):
    defaults = budget.get_memory_defaults(
        MixturePrior(8), Hardware(torch.device("cuda"), "bf16"), (side, side)
    )
    data = Recipe().with_defaults(defaults).data
    assert (data.batch_size, data.shard) == (batch_size, shard)


def test_map_of_many_classes_trains_at_the_resolution_of_the_head():
    arguments = {"backbone": toys.create_convnet(21), "prior": MixturePrior(32), "data": {"feature_size": 4}}
    job_experts = toys.train_minimal("segmentation", **arguments)
    expert = job_experts.build_expert()
    features = {"features": torch.randn(2, 9, 4, 4)}
    sample = ppap.NoisySample(torch.randn(2, 3, 4, 4), torch.zeros(2), (32, 32), None, None, features)
    assert expert.train()(sample).shape == (2, 21, 8, 8) and expert.eval()(sample).shape == (2, 21, 32, 32)
