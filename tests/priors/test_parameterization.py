"""Every scheduler, and every way to combine passes, against the closed-form mixture."""

import diffusers
import pytest
import torch
from diffusers.configuration_utils import ConfigMixin

import ppap_framework as ppap
import toys
from ppap_framework.priors.parameterization import filter_arguments, infer_parameterization
from ppap_framework.testing import MixturePrior

TARGET_CLASS, N, COMPONENT_STD = 2, 96, 0.1
PRIOR = MixturePrior(8, spread=COMPONENT_STD)
ALL = [name.removesuffix("Scheduler") for name in dir(diffusers) if name.endswith("Scheduler")]
REFUSED = {
    *(
        "Amused",
        "BlockRefinement",
        "DiscreteDDIM",
        "EntropyBound",
        "VQDiffusion",
        "RFD4Proteina",
    ),  # not images
    *("DDIMInverse", "DPMSolverMultistepInverse"),  # they add noise
    *("CogVideoXDPM", "KarrasVe", "RePaint", "ScoreSdeVe", "Helios", "HeliosDMD"),  # steps of other forms
    *("MiniMaxH3", "Piflow"),  # for video
}
VARIANTS = [
    *[(name, {}) for name in ALL if name not in REFUSED],
    *[
        (name, {"prediction_type": "v_prediction"})
        for name in ("DDIM", "EulerDiscrete", "UniPCMultistep", "EDMEuler")
    ],
    *[(name, {"prediction_type": "sample"}) for name in ("DDPM", "HeunDiscrete")],
    *[(name, {"use_karras_sigmas": True}) for name in ("DPMSolverMultistep", "EulerDiscrete")],
    ("UniPCMultistep", {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}),
    ("EulerDiscrete", {"prediction_type": "v_prediction", "timestep_type": "continuous"}),
    (
        "DDIM",
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
    ),
    ("DDPM", {"thresholding": True}),
    ("FlowMatchEulerDiscrete", {"shift": 3.0, "stochastic_sampling": True}),
]


class ExactDenoiser(diffusers.ModelMixin, ConfigMixin):
    """The mixture's denoiser. A row whose `prompted` is 0 differs a little, and its features mislead."""

    config_name = "config.json"

    def __init__(self, parameterization):
        super().__init__()
        self.parameterization, self.mixture, self.posterior = (
            parameterization,
            PRIOR.denoiser,
            torch.nn.Identity(),
        )

    def forward(self, sample, timestep, prompted):
        level = self.parameterization.get_level(timestep)
        x, log_snr = (
            sample / self.parameterization.get_input_scale(level),
            torch.full((len(sample),), level.log_snr),
        )
        logits = self.mixture.compute_logits(x, log_snr)
        self.posterior(torch.where(prompted[:, None] > 0, logits, logits.roll(1, 1))[..., None, None])
        a, b = self.parameterization.get_x0_coefficients(level)
        x0 = self.mixture(x, log_snr) + 1e-3 * (prompted - 1).view(-1, 1, 1, 1) * level.alpha * x.flip(-1)
        return ((x0 - a * x) / (b or 1),)


class LoopPipeline(diffusers.DiffusionPipeline):
    """`passes` lists the denoiser's calls, each with a 1 for its prompted rows and a 0 for the others."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, passes=((1,),), steps=40):
        scheduler, random, parameterization = self.scheduler, torch.manual_seed(0), self.unet.parameterization
        scheduler.set_timesteps(
            steps, **filter_arguments(scheduler.set_timesteps, {"intermediate_timesteps": None})
        )
        sample = torch.randn(N, 3, 8, 8) * parameterization.get_sample_scale(
            parameterization.get_level(scheduler.timesteps[0])
        )
        times = [*scheduler.timesteps, None]
        for index, timestep in enumerate(
            scheduler.timesteps[: -1 if parameterization.lists_final_timestep else None]
        ):
            level, outputs = parameterization.get_level(timestep), {}
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(sample, timestep)
            given = (
                sample / parameterization.get_sample_scale(level) * parameterization.get_input_scale(level)
            )
            for rows in passes:
                (output,) = self.unet(
                    given.repeat(len(rows), 1, 1, 1), timestep, torch.tensor(rows).repeat_interleave(N)
                )
                outputs |= dict(zip(rows, output.chunk(len(rows)), strict=True))
            output = outputs.get(0, outputs[1]).lerp(outputs[1], 3.0)
            timestep = timestep.expand(N) if parameterization.timestep_type == "cosine" else timestep
            sample = scheduler.step(
                output,
                timestep,
                sample,
                **filter_arguments(scheduler.step, {"generator": random, "prev_timestep": times[index + 1]}),
            )[0]
        return sample / parameterization.data_scale / 2 + 0.5


class Posterior(torch.nn.Module):
    """The exact class posterior, computed from the sample or read from the denoiser."""

    through_prior = False

    def __init__(self, taps):
        super().__init__()
        self.taps = taps

    def forward(self, sample):
        return (
            sample.features["posterior"][..., 0, 0]
            if self.taps
            else PRIOR.denoiser.compute_logits(sample.x, sample.log_snr)
        )


def sample_guided(scheduler, taps, **call):
    experts = toys.train(kind="naive", training={"ranges": 1}, guidance={"rule": "constant", "scale": 1.0})
    experts.get_expert = lambda log_snr: Posterior(taps)
    pipe = LoopPipeline(ExactDenoiser(infer_parameterization(scheduler)), scheduler)
    with ppap.guided(pipe, ppap.Guide(experts, TARGET_CLASS)):
        return pipe(**call)


@pytest.mark.parametrize("name, config", VARIANTS, ids=str)
def test_exact_guidance_samples_the_true_conditional(name, config):
    rgb = sample_guided(getattr(diffusers, f"{name}Scheduler")(**config), ("posterior",))
    residual = rgb * 2 - 1 - PRIOR.denoiser.means[TARGET_CLASS]
    assert (toys.find_nearest_component(rgb) == TARGET_CLASS).float().mean() > 0.97
    assert residual.mean(0).abs().mean() < 0.02 and residual.std() < 1.5 * COMPONENT_STD


@pytest.mark.parametrize(
    "passes", [((0, 1),), ((1, 0),), ((1,), (0,)), ((0,), (1,)), ((0, 1), (0,))], ids=str
)
@pytest.mark.parametrize("name", ["EulerDiscrete", "FlowMatchEulerDiscrete"])
def test_readouts_read_the_prompted_pass_wherever_it_is(name, passes):
    scheduler = getattr(diffusers, f"{name}Scheduler")
    read, computed = (
        sample_guided(scheduler(), taps, passes=passes, steps=20) for taps in (("posterior",), ())
    )
    torch.testing.assert_close(read, computed, atol=2e-3, rtol=0)
    assert (toys.find_nearest_component(read) == TARGET_CLASS).float().mean() > 0.95


@pytest.mark.parametrize("name", sorted(REFUSED & set(ALL) - {"Amused", "VQDiffusion", "RFD4Proteina"}))
def test_unsupported_schedulers_are_rejected_before_any_work(name, cache):
    pipe = toys.create_text_pipeline("sd1")
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler")()
    with pytest.raises(ppap.ModelError, match=f"{name}Scheduler"):
        toys.train_minimal(prior=pipe)
    assert not cache.exists()


@pytest.mark.parametrize("name", ["EulerDiscrete", "EDMEuler", "CMStochasticIterative", "KDPM2Discrete"])
def test_a_plain_network_gets_the_input_that_its_scheduler_would_give(name):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    parameterization = infer_parameterization(scheduler)
    scheduler.set_timesteps(10)
    level, x = parameterization.get_level(scheduler.timesteps[0]), torch.ones(1, 1, 1, 1)
    given = scheduler.scale_model_input(x * parameterization.get_sample_scale(level), scheduler.timesteps[0])
    assert float(given) == pytest.approx(parameterization.get_input_scale(level), rel=1e-3)
