"""The contract of `Metric`, checked against every implementation."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from digitlab.config.base_options import METRIC_NAMES
from digitlab.evaluation import metrics
from digitlab.evaluation.diagnostics import diagnose_predictions
from digitlab.evaluation.validation_predictions import NO_OFFSETS, ValidationPredictions, select_best_index

ROW_COUNT, CLASS_COUNT = 600, 8
LABELS = np.random.default_rng(0).choice(CLASS_COUNT, ROW_COUNT, p=[0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05, 0.05])
REFERENCE_IMPLEMENTATIONS = {
    "log_loss": lambda probabilities: sklearn_metrics.log_loss(LABELS, probabilities),
    "accuracy": lambda probabilities: sklearn_metrics.accuracy_score(LABELS, probabilities.argmax(1)),
    "balanced_accuracy": lambda probabilities: sklearn_metrics.balanced_accuracy_score(LABELS, probabilities.argmax(1)),
    "macro_f1": lambda probabilities: sklearn_metrics.f1_score(LABELS, probabilities.argmax(1), average="macro"),
    "auc": lambda probabilities: sklearn_metrics.roc_auc_score(LABELS, probabilities, multi_class="ovr"),
    "top3_accuracy": lambda probabilities: sklearn_metrics.top_k_accuracy_score(LABELS, probabilities, k=3),
    "top5_accuracy": lambda probabilities: sklearn_metrics.top_k_accuracy_score(LABELS, probabilities, k=5),
}


def sample_probabilities(signal, seed):
    noise = np.random.default_rng(seed).normal(size=(ROW_COUNT, CLASS_COUNT))
    return softmax(signal * np.eye(CLASS_COUNT)[LABELS] + noise, axis=1)


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_metric_contract(name):
    metric = metrics.METRICS[name]()
    strong, weak = sample_probabilities(signal=3, seed=1), sample_probabilities(signal=1, seed=2)
    score = metric.score(strong, LABELS)
    assert score == pytest.approx(REFERENCE_IMPLEMENTATIONS[metric.name](strong))
    assert metric.score(strong[::-1], LABELS[::-1]) == pytest.approx(score)
    assert (score > metric.score(weak, LABELS)) == metric.higher_is_better

    difference = metric.compare(strong, weak, LABELS)
    assert difference.mean == pytest.approx(score - metric.score(weak, LABELS))
    assert difference.is_significant
    assert difference.improves_by_one_standard_error
    assert metric.compare(weak, strong, LABELS).is_significantly_worse
    assert metric.compare(strong, weak, LABELS) == difference
    assert not metric.compare(strong, strong, LABELS).is_significant

    with_unknown_label = np.append(-1, LABELS[1:])
    assert np.isfinite(metric.score(strong, with_unknown_label))

    better, worse = (ValidationPredictions(values, LABELS, metric=metric) for values in (strong, weak))
    assert better.sort_key < worse.sort_key
    assert (better.outperforms(worse), worse.outperforms(better), better.outperforms(better)) == (True, False, False)


@pytest.mark.parametrize("name", ["balanced_accuracy", "macro_f1", "auc"])
def test_the_bootstrap_standard_error_matches_the_spread_over_datasets(name):
    metric = metrics.METRICS[name]()
    differences = [
        metric.compare(sample_probabilities(2, 2 * seed), sample_probabilities(2, 2 * seed + 1), LABELS)
        for seed in range(100)
    ]
    spread = np.std([difference.mean for difference in differences])
    assert np.mean([difference.standard_error for difference in differences]) == pytest.approx(spread, rel=0.2)


def test_resampled_auc_counts_ties_as_half():
    probabilities = sample_probabilities(1, 1).round(1)
    (auc,) = metrics.RocAuc().score_resamples(probabilities, LABELS, np.ones((ROW_COUNT, 1)))
    assert auc == pytest.approx(metrics.RocAuc().score(probabilities, LABELS))


def test_one_error_is_not_significant_when_each_class_has_one_row():
    labels, correct = np.arange(50), np.eye(50)
    assert not metrics.BalancedAccuracy().compare(correct, correct[[1, *labels[1:]]], labels).is_significant


def test_top_k_accuracy_gives_no_credit_for_tied_zeros():
    probabilities = np.eye(CLASS_COUNT)[[7, 7, 7]]
    assert metrics.Top3Accuracy().score_samples(probabilities, np.array([1, 2, -1])).tolist() == [1, 0, 0]


@pytest.mark.parametrize(("name", "expected"), [("balanced_accuracy", 2 / 4), ("auc", 3 / 4)])
def test_each_class_that_a_model_lacks_lowers_a_mean_over_classes(name, expected):
    names = np.repeat(list("abcd"), 10)
    probabilities = np.repeat([[0.9, 0.1], [0.1, 0.9], [0.5, 0.5], [0.5, 0.5]], 10, 0)
    labels, metric = np.repeat([0, 1, -1, -1], 10), metrics.METRICS[name]()
    assert ValidationPredictions(probabilities, labels, False, metric, NO_OFFSETS, names).score == expected


def test_a_good_ranking_of_a_rare_class_is_above_chance_only_under_auc():
    labels = (np.arange(1000) < 30).astype(int)
    positive = 0.01 * np.exp(np.random.default_rng(0).normal(size=1000).clip(-2, 2) + 1.5 * labels)
    probabilities = np.stack([1 - positive, positive], 1)
    assert ValidationPredictions(probabilities, labels).is_at_chance
    assert not ValidationPredictions(probabilities, labels, metric=metrics.RocAuc()).is_at_chance
    assert ValidationPredictions(probabilities[::-1], labels, metric=metrics.RocAuc()).is_at_chance
    assert diagnose_predictions(probabilities, labels, "ab", "auc") == ["the model never predicts 'b'"]
    assert "chance" in diagnose_predictions(probabilities, labels, "ab", "accuracy")[0]


def build_binary_predictions(error_count, is_informative):
    """Errors are in the first rows. If `is_informative`, they have a low confidence, and so a low log loss."""
    labels = np.arange(400) % 2
    true_probabilities = np.where(np.arange(400) < error_count, 0.45 if is_informative else 0.1, 0.9)
    positive = np.where(labels, true_probabilities, 1 - true_probabilities)
    return ValidationPredictions(np.stack([1 - positive, positive], 1), labels, metric=metrics.Accuracy())


@pytest.mark.parametrize(
    ("candidate", "reference", "expected"),
    [
        ((40, True), (40, False), True),  # a tie, with a better log loss
        ((41, True), (40, False), False),  # log loss never outweighs the metric
        ((38, False), (40, True), False),  # two rows do not outweigh a much worse log loss
        ((25, False), (40, True), True),  # a significant gain does
    ],
)
def test_log_loss_breaks_ties_in_the_promotion_rule(candidate, reference, expected):
    assert build_binary_predictions(*candidate).outperforms(build_binary_predictions(*reference)) == expected


def test_selection_prefers_the_lower_log_loss_only_among_ties():
    candidates = [build_binary_predictions(*arguments) for arguments in [(40, False), (40, True), (60, True)]]
    assert select_best_index(candidates) == 1
    assert min(candidates, key=lambda candidate: candidate.sort_key) is candidates[1]
    assert candidates[2].log_loss < candidates[0].log_loss
    assert select_best_index([candidates[2], candidates[0]]) == 1
