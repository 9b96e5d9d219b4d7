"""Class guidance, on the CIFAR-10 prior and on the faces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import ppap_framework as ppap
from benchmark_data import CLASSES
from harness import BenchmarkRunner
from intervals import estimate_proportion
from reparameterized_priors import reparameterize_prior
from scoring import Estimates

DDIM_STEPS = 25


def train_resnet20_experts(runner: BenchmarkRunner, **settings: Any) -> ppap.Experts:
    return runner.train(backbone=runner.data_source.load_resnet(20), **settings)


def train_hair_color_experts(runner: BenchmarkRunner) -> ppap.Experts:
    faces = runner.data_source.faces
    return runner.train(prior=faces.prior, backbone=faces.teacher, options={"labels": faces.colors})


def run_unguided(runner: BenchmarkRunner) -> None:
    runner.report_classes(runner.get_unguided_images(runner.n))


def run_real(runner: BenchmarkRunner) -> None:
    """Score real images, as a reference."""
    rgb, labels = runner.data_source.load_images("train")
    pools = [iter(rgb[labels == label]) for label in range(len(CLASSES))]
    runner.report_classes(torch.stack([next(pools[label]) for label in runner.expected]))


def run_hub(runner: BenchmarkRunner, **settings: Any) -> None:
    runner.report_classes(runner.sample(runner.train(**settings), runner.expected.tolist()))


def run_resnet20(runner: BenchmarkRunner, **settings: Any) -> None:
    runner.report_classes(runner.sample(train_resnet20_experts(runner, **settings), runner.expected.tolist()))


def run_stock_ddim(runner: BenchmarkRunner) -> None:
    experts, pipe = runner.train(), diffusers.DDIMPipeline(**runner.prior.pipeline.components)
    pipe.set_progress_bar_config(disable=True)

    def generate_batch(count: int, generator: torch.Generator) -> Tensor:
        generated = pipe(count, generator, num_inference_steps=DDIM_STEPS, output_type="np").images
        return torch.from_numpy(generated).permute(0, 3, 1, 2)

    batches, generator, outputs = runner.expected.split(runner.batch_size), torch.manual_seed(runner.seed), []
    for expected in batches:
        with ppap.guided(pipe, ppap.Guide(experts, expected.tolist())):
            outputs.append(generate_batch(len(expected), generator))
    runner.report_classes(torch.cat(outputs))
    generator.manual_seed(runner.seed)
    runner.report_images(
        torch.cat([generate_batch(len(each), generator) for each in batches]),
        runner.scorer.score_realism,
        "-unguided",
    )


def run_reparameterized(runner: BenchmarkRunner, **options: Any) -> None:
    """Guide the same denoiser in another parameterization. Only a latent one needs new experts."""
    pipe = reparameterize_prior(runner.prior, **options).to(runner.device)
    experts = (
        runner.train(prior=pipe, options={"vocabulary": "cifar10"}) if "fold" in options else runner.train()
    )
    runner.report_classes(runner.sample(experts, runner.expected.tolist(), prior=pipe))


class Backdrop(nn.Module):
    """Logits of a dark, a middling and a light background, from the brightness of the two sides."""

    labels = ("dark", "middling", "light")

    def forward(self, rgb: Tensor) -> Tensor:
        brightness = torch.cat([rgb[..., :5], rgb[..., -5:]], 3).mean((1, 2, 3))
        return -100 * (brightness[:, None] - rgb.new_tensor([0.25, 0.5, 0.75])) ** 2


def create_face_scorer(
    runner: BenchmarkRunner, teacher: nn.Module, expected: Tensor
) -> Callable[[Tensor], Estimates]:
    return lambda rgb: (
        {"accuracy": estimate_proportion(teacher(rgb).argmax(1) == expected)} | runner.scorer.score_faces(rgb)
    )


def run_faces(runner: BenchmarkRunner) -> None:
    face_data = runner.data_source.faces
    expected = torch.arange(runner.n) % len(face_data.colors)
    score = create_face_scorer(runner, face_data.teacher, expected)
    runner.report_images(runner.sample(train_hair_color_experts(runner), expected.tolist()), score)
    runner.report_images(runner.get_unguided_images(runner.n, face_data.prior), score, "-unguided")


def run_faces_backdrop(runner: BenchmarkRunner) -> None:
    teacher, expected = Backdrop(), torch.arange(runner.n) % len(Backdrop.labels)
    options = {"labels": list(teacher.labels)}
    experts = runner.train(prior=runner.data_source.faces.prior, backbone=teacher, options=options)
    runner.report_images(
        runner.sample(experts, expected.tolist()), create_face_scorer(runner, teacher, expected)
    )


CASES = {
    "unguided": run_unguided,
    "real": run_real,
    "hub": run_hub,
    "hub-resnet50": partial(run_hub, backbone="hf:microsoft/resnet-50"),
    "resnet20": run_resnet20,
    "resnet20-lora": partial(run_resnet20, kind="lora"),
    "stock-ddim": run_stock_ddim,
    "v-prediction": partial(run_reparameterized, prediction="v_prediction"),
    "flow": partial(run_reparameterized, prediction="flow_prediction"),
    "latent": partial(run_reparameterized, fold=2),
    "faces": run_faces,
    "faces-backdrop": run_faces_backdrop,
}
