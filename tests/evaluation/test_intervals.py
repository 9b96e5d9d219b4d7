import pytest
import torch
from scipy import stats
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric

from ppap_framework.evaluation import intervals
from ppap_framework.evaluation.distribution_metrics import ReferenceDistribution
from ppap_framework.evaluation.scoring import estimate_diversity


def sample_normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_mean_and_paired_difference_intervals_match_scipy():
    a, b = sample_normal(2, 30)
    wilson = stats.binomtest(int((a > 0).sum()), 30).proportion_ci(method="wilson")
    assert intervals.estimate_mean((a > 0).float())[1:] == pytest.approx(tuple(wilson))
    assert intervals.estimate_paired_difference(a + b, a)[1:] == pytest.approx(
        tuple(stats.ttest_rel(a + b, a).confidence_interval())
    )


def test_paired_proportion_interval_has_nominal_coverage_and_is_narrower_than_unpaired():
    pairs = [((z < 0.5244).float(), (z < 0).float()) for z in sample_normal(300, 40)]  # 70% and 50%
    paired = [intervals.estimate_paired_difference(a, b) for a, b in pairs]
    assert sum(estimate.low <= 0.2 <= estimate.high for estimate in paired) > 0.92 * len(paired)
    a, b = pairs[0]
    assert paired[0].low > intervals.estimate_paired_difference(a, b.roll(1)).low


@pytest.mark.parametrize("width", [5, 60])
def test_fid_and_kid_match_torch_fidelity(width):
    generated, real = 0.3 + 1.2 * sample_normal(40, width), sample_normal(40, width, seed=1)
    metrics = ReferenceDistribution(real, is_inception=True).compute_metrics(generated)
    fid = fid_statistics_to_metric(*map(fid_features_to_statistics, (generated, real)), verbose=False)
    kid = kid_features_to_metric(generated, real, kid_subset_size=40, kid_subsets=1, verbose=False)
    assert metrics["fid"].value == pytest.approx(fid["frechet_inception_distance"], rel=1e-5)
    assert metrics["kid"].value == pytest.approx(kid["kernel_inception_distance_mean"])


def test_diversity_ignores_differences_between_targets():
    unguided, groups = sample_normal(40, 8), torch.arange(40).view(2, 20)
    group_offset = 100 * (torch.arange(40) >= 20)[:, None]
    assert estimate_diversity(unguided / 2 + group_offset, unguided, list(groups)) == pytest.approx(
        (0.5, 0.5, 0.5)
    )
