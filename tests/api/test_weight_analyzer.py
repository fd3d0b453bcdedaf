import math

import numpy as np
import pytest

import tfdebug
from tfdebug import WeightAnalyzer

from support import normal


def test_the_norm_is_summed_in_float64():
    large = normal(4096, 1024)
    assert WeightAnalyzer.compute_l2_norm(large) == pytest.approx(np.linalg.norm(large.astype(np.float64)), rel=1e-12)
    assert WeightAnalyzer.compute_l2_norm(np.float32([3e30, 4e30])) == pytest.approx(5e30)
    assert WeightAnalyzer.compute_l2_norm([[3, 4]]) == pytest.approx(5)
    assert WeightAnalyzer.compute_l2_norm([]) == 0
    assert math.isnan(WeightAnalyzer.compute_l2_norm([1, math.nan]))
    assert WeightAnalyzer.compute_l2_norm([1, -math.inf]) == math.inf


def test_distributions_pool_by_element_and_keep_the_callers_order():
    layers = [normal(30, 40) + 5, np.exp(normal(7, std=1)) + 2, *(normal(3, 3, seed=seed) + 3 for seed in range(10))]
    analysis = WeightAnalyzer.analyze_weight_distribution(layers)
    assert [layer.statistics.max for layer in analysis.layer_analyses] == [layer.max() for layer in layers]
    x = np.concatenate([layer.ravel() for layer in layers]).astype(np.float64)
    z, overall = (x - x.mean()) / x.std(), analysis.overall_statistics
    assert (overall.min, overall.max, overall.zero_fraction) == (x.min(), x.max(), 0)
    assert (overall.mean, overall.std_dev) == pytest.approx((x.mean(), x.std()))
    assert (overall.skewness, overall.kurtosis) == pytest.approx(((z**3).mean(), (z**4).mean() - 3))


def test_outliers_are_counted_and_the_largest_listed():
    x = normal(500, 400).astype(np.float64)
    z = np.abs(x - x.mean()) / x.std()
    (outliers,) = WeightAnalyzer.analyze_weight_distribution({"w": x, "flat": np.ones(9)}).outlier_detection
    assert (outliers.beyond_3_sigma, outliers.beyond_5_sigma) == ((z > 3).sum(), (z > 5).sum())
    assert [each.weight_index for each in outliers.largest] == np.argsort(-z, axis=None)[:5].tolist()


def test_a_nan_is_never_healthy_and_nothing_is_not_excellent():
    analysis = WeightAnalyzer().analyze_weight_distribution([normal(4, 4), np.float32([1, np.nan])])
    assert (analysis.distribution_health.status, analysis.distribution_health.score) == ("fail", 40)
    assert [[issue.rule for issue in layer.issues] for layer in analysis.layer_analyses] == [[], ["non-finite"]]
    nothing = WeightAnalyzer.analyze_weight_distribution([])
    assert (nothing.distribution_health.status, nothing.overall_statistics.mean) == ("incomplete", None)


def test_large_weights_alone_cost_nothing():
    assert WeightAnalyzer.analyze_weight_distribution([normal(50, 50, std=200)]).distribution_health.score == 100


@pytest.mark.parametrize("place", [0, 3])
def test_an_explosions_severity_does_not_depend_on_order(place):
    norms = [1.0, 2.0, 3.0]
    norms.insert(place, 900.0)
    result = WeightAnalyzer.detect_gradient_explosion([np.float32([norm]) for norm in norms], threshold=10)
    assert [(layer.layer_index, layer.severity) for layer in result.exploding_layers] == [(place, "critical")]
    assert (result.max_gradient_norm, result.explosion_ratio, result.overall_severity) == (900, 0.25, "critical")
    assert (result.mean_gradient_norm, result.std_gradient_norm) == pytest.approx((np.mean(norms), np.std(norms)))


def test_explosions_at_the_edges():
    calm = WeightAnalyzer.detect_gradient_explosion({"a": [1.0]}, threshold=1)
    assert (calm.exploding_layers, calm.overall_severity, calm.mitigation_recommendations) == ([], "none", [])
    broken = WeightAnalyzer.detect_gradient_explosion({"a": [1.0], "b": [math.nan]}, threshold=1e9)
    assert ([layer.name for layer in broken.exploding_layers], broken.overall_severity) == (["b"], "critical")
    assert WeightAnalyzer.detect_gradient_explosion([], threshold=1).explosion_ratio is None
    with pytest.raises(tfdebug.TfdebugError, match="unknown dtype"):
        WeightAnalyzer.detect_gradient_explosion([["text"]], threshold=1)


def test_constant_layers_pool_to_no_spread():
    overall = WeightAnalyzer.analyze_weight_distribution([np.full(3, 0.1), np.full(7, 0.1)]).overall_statistics
    assert (overall.mean, overall.std_dev, overall.skewness, overall.kurtosis) == (0.1, 0, None, None)
