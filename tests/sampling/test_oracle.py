"""A Gaussian mixture has a closed-form class posterior, so exact guidance must give the true conditional."""

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.config import Guidance, Solver
from ppap_framework.noise import Level, create_generator, sample_noise
from ppap_framework.sampling.solver import compute_levels
from ppap_framework.testing import MixturePrior
from ppap_plugins import rules
from reparameterized_priors import reparameterize_prior

COMPONENT_STD, TARGET_CLASS, N = 0.1, 2, 256


class Posterior(torch.nn.Module):
    taps, through_prior = (), False

    def __init__(self, prior, codec=None):
        super().__init__()
        self.parts = prior, codec

    def forward(self, view):
        prior, codec = self.parts
        return prior.denoiser.compute_logits(codec.to_pixels(view.x) if codec else view.x, view.log_snr)


def create_oracle_experts(prior, codec=None, scale=1.0):
    experts = toys.train(kind="naive", training={"ranges": 1}, guidance={"rule": "constant", "scale": scale})
    experts.get_expert = lambda log_snr: Posterior(prior, codec)
    return experts


def assert_true_conditional(rgb, prior):
    residual = rgb * 2 - 1 - prior.denoiser.means[TARGET_CLASS]
    assert (toys.find_nearest_component(rgb) == TARGET_CLASS).float().mean() > 0.98
    assert residual.mean(0).abs().mean() < 0.01
    assert residual.std() == pytest.approx(COMPONENT_STD, rel=0.15)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "flow_prediction"])
@pytest.mark.parametrize(
    "solver",
    [
        {"solver": "ddpm", "steps": 300},
        {"solver": "ddim"},
        {"solver": "dpm++"},
        {"solver": "sde-dpm++"},
        {"solver": "sde-dpm++", "deterministic_from_log_snr": 1.5, "spacing": "focused"},
        {"solver": "sa", "eta": 0.3},
    ],
    ids=str,
)
def test_our_sampler_samples_the_true_conditional(solver, prediction):
    prior = MixturePrior(8, spread=COMPONENT_STD)
    sampling = {"steps": 60, "spacing": "quadratic", **solver}
    pipe = reparameterize_prior(prior, prediction)
    result = ppap.sample(
        create_oracle_experts(prior), TARGET_CLASS, n=N, prior=pipe, sampling=sampling, batch_size=N
    )
    assert_true_conditional(result.images, prior)


def test_a_stock_flow_pipeline_samples_the_true_conditional():
    prior = MixturePrior(8, spread=COMPONENT_STD)
    pipe = reparameterize_prior(prior, "flow_prediction")
    with ppap.guided(pipe, ppap.Guide(create_oracle_experts(prior), TARGET_CLASS)):
        output = pipe(
            N, num_inference_steps=100, output_type="np", generator=torch.Generator().manual_seed(0)
        )
    assert_true_conditional(torch.from_numpy(output.images).permute(0, 3, 1, 2), prior)


def compute_gradient(prior, x, level):
    x = x.clone().requires_grad_()
    log_p = prior.denoiser.compute_logits(x, torch.full((len(x),), level.log_snr)).log_softmax(1)[
        :, TARGET_CLASS
    ]
    return torch.autograd.grad(log_p.sum(), x)[0]


@pytest.mark.parametrize(
    "solver, variance", [("ddim", "fixed_small"), ("ddpm", "fixed_small"), ("ddpm", "fixed_large")]
)
def test_the_papers_update_rules(solver, variance):
    prior, scale, settings = MixturePrior(8), 7.5, {"solver": solver, "steps": 10, "spacing": "leading"}
    prior.variance_type = variance
    generators = [create_generator("sample", 0, index) for index in range(4)]
    x, grid = sample_noise(prior.shape, generators), compute_levels(Solver(**settings), prior.schedule)
    for now, then in zip(grid, [*grid[1:], Level(80)], strict=True):
        x0, grad = prior.predict(x, now, None).x0, compute_gradient(prior, x, now)
        if solver == "ddim":
            epsilon = (x - now.alpha * x0) / now.sigma - scale * now.sigma * grad
            x = then.alpha * (x - now.sigma * epsilon) / now.alpha + then.sigma * epsilon
        else:
            beta = 1 - (now.alpha / then.alpha) ** 2
            mean = (then.alpha * beta * x0 + (1 - beta) ** 0.5 * then.sigma**2 * x) / now.sigma**2
            spread = (
                beta
                if variance == "fixed_large" and now != grid[-1]
                else beta * (then.sigma / now.sigma) ** 2
            )
            x = mean + scale * spread * grad + spread**0.5 * sample_noise(prior.shape, generators)
    actual = ppap.sample(
        create_oracle_experts(prior, scale=scale), TARGET_CLASS, n=4, prior=prior, sampling=settings
    ).images
    torch.testing.assert_close(actual, (x / 2 + 0.5).clamp(0, 1), atol=2e-3, rtol=0)


def test_the_papers_grids():
    schedule = MixturePrior(8).schedule

    def get_timesteps(**settings):
        return [
            round(schedule.timestep(level.log_snr)) for level in compute_levels(Solver(**settings), schedule)
        ]

    assert get_timesteps(steps=25, spacing="leading") == list(range(960, -1, -40))
    assert get_timesteps(steps=250, spacing="linspace")[::249] == [999, 0]


def test_focused_steps_span_the_schedule_and_are_densest_at_the_focus():
    schedule = MixturePrior(8).schedule
    grid = torch.tensor(
        [
            level.log_snr
            for level in compute_levels(Solver(spacing="focused", focus=-1.5, start_log_snr=-6), schedule)
        ]
    )
    assert grid[[0, -1]].tolist() == pytest.approx([-6, schedule.table[0]], abs=1e-4)
    assert len(grid) == 25 and -2 < grid[grid.diff().argmin()] < 0


def test_the_norm_ratio_and_the_cap_hold_for_each_image():
    level, (x, x0, grad) = Level(-1.0), torch.randn(3, 2, 3, 4, 4)
    grad = grad * torch.tensor([1e-25, 1e3]).view(2, 1, 1, 1)
    added = (
        rules.Norm(Guidance(scale=0.3)).shift(ppap.Push(grad, level, x, x0, torch.ones(2, 1, 1, 1)))
        * level.alpha
        / level.sigma**2
    )
    score = (level.alpha * x0 - x) / level.sigma**2
    torch.testing.assert_close(added.flatten(1).norm(dim=1), 0.3 * score.flatten(1).norm(dim=1))
    small, large = rules.Capped(Guidance(scale=2, cap=0.3)).shift(
        ppap.Push(grad, level, x, x0, torch.ones(2, 1, 1, 1))
    )
    torch.testing.assert_close(small, 2 * level.sigma**2 / level.alpha * grad[0], atol=0, rtol=1e-5)
    assert large.square().mean().sqrt() == pytest.approx(0.3 * level.sigma)
