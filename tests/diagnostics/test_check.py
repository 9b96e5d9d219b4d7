from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework import diagnostics
from ppap_framework.diagnostics import cost, gaussian_mixture_check, pipeline_checks, random_weight_pipelines
from ppap_framework.guidance.guided_denoiser import GuidedDenoiser
from ppap_framework.hardware import Hardware

SMALL_UNET = {"sample_size": 4, "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
SMALL_DENOISERS = {
    "SD 1.5": {**SMALL_UNET, "block_out_channels": (8,) * 4},
    "SDXL": {**SMALL_UNET, "block_out_channels": (8,) * 3, "transformer_layers_per_block": 1},
    "Flux": {
        **dict.fromkeys(["num_layers", "num_attention_heads"], 2),
        **{"num_single_layers": 1, "attention_head_dim": 8, "axes_dims_rope": (4, 2, 2)},
    },
}


def skip_check(*_, **__):
    raise torch.OutOfMemoryError("out of memory")


def shrink_spec(spec):
    vae_config = {
        **spec.vae_config,
        "block_out_channels": (8,) * 4,
        "norm_num_groups": 2,
        "layers_per_block": 1,
    }
    return replace(
        spec,
        denoiser_config={**spec.denoiser_config, **SMALL_DENOISERS[spec.name]},
        vae_config=vae_config,
        image_size=64,
    )


def test_random_weight_models_have_the_published_parameter_counts():
    denoisers = [
        spec.create_networks(torch.device("meta"), torch.bfloat16)[0]
        for spec in random_weight_pipelines.PIPELINE_SPECS
    ]
    assert [denoiser.num_parameters() for denoiser in denoisers] == [
        859_520_964,
        2_567_463_684,
        11_901_408_320,
    ]
    assert sum(weight.numel() for weight in random_weight_pipelines.ResNet50().parameters()) == 25_557_032


def test_timed_steps_are_guided(cache, monkeypatch):
    guided_steps, compute_update = [], GuidedDenoiser.compute_update
    monkeypatch.setattr(
        GuidedDenoiser,
        "compute_update",
        lambda self, output: guided_steps.append(output.step) or compute_update(self, output),
    )
    monkeypatch.setattr(cost, "ResNet50", lambda: toys.create_convnet(3, pooled=True))
    findings = list(
        cost.measure_guidance_cost(
            shrink_spec(random_weight_pipelines.FLUX), ["lora"], Hardware.select_device("cpu", "fp32")
        )
    )
    assert len(findings) == 2 and guided_steps[1 - cost.GUIDED_STEP_COUNT :] == list(
        range(1, cost.GUIDED_STEP_COUNT)
    )


def test_failure_does_not_stop_other_checks_and_paths_are_redacted(tmp_path, monkeypatch):
    check_guidance = gaussian_mixture_check.check_guidance

    def fail_unless_lora(kind, device, precision):
        if (kind, precision) != ("lora", "fp32"):
            raise OSError(f"cannot open {Path.home() / 'My Secret Project' / 'weights'}")
        return check_guidance(kind, device, precision)

    monkeypatch.setattr(gaussian_mixture_check, "check_guidance", fail_unless_lora)
    monkeypatch.setattr(gaussian_mixture_check, "check_default_job", skip_check)
    monkeypatch.setattr(pipeline_checks, "check_pipeline", skip_check)
    monkeypatch.setattr(pipeline_checks, "measure_throughput", skip_check)
    report = diagnostics.check(tmp_path / "report.txt", "cpu")
    text = (tmp_path / "report.txt").read_text()
    assert [result.outcome for _, result in report.findings[:2]] == ["FAILED", "ok"] and not report.passed
    assert "cannot open" in text and "Secret" not in text and str(Path.home()) not in text
    with pytest.raises(ppap.InputError, match="new file"):
        diagnostics.check(tmp_path / "report.txt")


def test_report_does_not_pass_if_every_check_is_skipped(monkeypatch):
    monkeypatch.setattr(diagnostics, "_collect_checks", lambda _: {"only check": skip_check})
    report = diagnostics.check(device="cpu")
    assert not report.passed and repr(report).endswith("NOT VERIFIED, no check ran: 2 skipped.")


def test_compiled_pipeline_check_detects_a_changed_image(monkeypatch):
    def corrupt_denoiser(unet, backend):
        unet.conv_out.bias.data += 1
        return unet

    monkeypatch.setattr(torch, "compile", corrupt_denoiser)
    hardware = Hardware.select_device("cpu")
    assert next(pipeline_checks.check_pipeline(hardware, is_compiled=False)).outcome == "ok"
    assert next(pipeline_checks.check_pipeline(hardware, is_compiled=True)).outcome == "FAILED"


def test_throughput_is_reported_beside_the_bare_network(monkeypatch):
    config = {**pipeline_checks.CIFAR_UNET_CONFIG, **SMALL_UNET, "sample_size": 8}
    monkeypatch.setattr(pipeline_checks, "CIFAR_UNET_CONFIG", {**config, "block_out_channels": (8,) * 4})
    monkeypatch.setattr(cost, "time_denoiser", lambda *_: 2.0)
    (result,) = pipeline_checks.measure_throughput(Hardware.select_device("cpu", "fp32"))
    assert "images/s at 4 steps, bare network 2 images/s" in result.detail
