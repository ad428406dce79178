import numpy as np
import pytest
from scipy.special import softmax

from digitlab.evaluation.decision_offsets import choose_offsets
from digitlab.evaluation.metrics import Accuracy, BalancedAccuracy, MacroF1
from digitlab.inference.temperature import apply_offsets

PRIOR = np.array([0.8, 0.12, 0.05, 0.03])


def simulate_rows(row_count, seed, prior=PRIOR, separation=1.5):
    """The exact posterior probabilities of Gaussian classes, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(prior), row_count, p=prior)
    features = rng.normal(size=(row_count, len(prior))) + separation * np.eye(len(prior))[labels]
    return softmax(separation * features + np.log(prior), 1), labels


@pytest.mark.parametrize(("metric", "min_gain"), [(BalancedAccuracy(), 0.15), (MacroF1(), 0.02)])
def test_offsets_improve_the_metric_on_new_rows(metric, min_gain):
    offsets = choose_offsets(*simulate_rows(3000, 0), metric)
    probabilities, labels = simulate_rows(50_000, 1)
    adjusted = apply_offsets(probabilities, offsets.values)
    assert metric.score(adjusted, labels) > metric.score(probabilities, labels) + min_gain
    np.testing.assert_allclose(adjusted.sum(1), 1)


def test_offsets_for_balanced_accuracy_approach_the_bayes_rule():
    offsets = choose_offsets(*simulate_rows(20_000, 0), BalancedAccuracy())
    assert np.ptp(offsets.values + np.log(PRIOR)) < 0.4


def test_a_rows_offsets_are_independent_of_its_label():
    probabilities, labels = simulate_rows(500, 0)
    changed_labels = labels.copy()
    changed_labels[7] = (labels[7] + 1) % 4
    before, after = (choose_offsets(probabilities, values, BalancedAccuracy()) for values in (labels, changed_labels))
    assert np.array_equal(before.cross_fitted[7], after.cross_fitted[7])
    assert not np.array_equal(before.cross_fitted[8], after.cross_fitted[8])


def test_offsets_are_dropped_where_they_do_not_help():
    assert choose_offsets(*simulate_rows(500, 0), Accuracy()) is None
    assert choose_offsets(*simulate_rows(500, 0, separation=8), MacroF1()) is None
    balanced = [choose_offsets(*simulate_rows(500, seed, np.full(4, 0.25)), MacroF1()) for seed in range(10)]
    assert balanced.count(None) >= 7


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1], [-1, -1, 2], [0, 1, 2, 3, 0, 0]])
def test_tiny_validation_sets_with_missing_classes_get_no_offsets(labels):
    assert choose_offsets(np.eye(4)[labels], np.array(labels), MacroF1()) is None
