import numpy as np
import pytest
from sample_data import load_mnist_digits
from scipy import special, stats
from sklearn import metrics

from digitlab.data.hashing import hash_images
from digitlab.ensembling.selection import (
    choose_weighting,
    compute_greedy_weights,
    compute_top_k_weights,
    cross_fit_blend,
    get_weighting_methods,
)
from digitlab.evaluation.calibration import CROSS_FIT_FOLD_COUNT, cross_calibrate, fit_temperature
from digitlab.evaluation.comparison import compute_paired_difference
from digitlab.evaluation.duplicates import NearDuplicateFinder, find_duplicate_images
from digitlab.evaluation.metrics import Accuracy, LogLoss
from digitlab.evaluation.scores import (
    compute_accuracy_by_coverage,
    compute_classification_report,
    compute_confusion_matrix,
    compute_split_metrics,
    compute_wilson_interval,
    is_above_chance,
)
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.inference.temperature import apply_temperature

LABELS = np.random.default_rng(0).integers(0, 5, 3000)


def simulate_probabilities(separation, seed, labels=LABELS):
    """Calibrated probabilities for Gaussian classes whose means are `separation` along each axis."""
    features = np.random.default_rng(seed).normal(size=(len(labels), 5)) + separation * np.eye(5)[labels]
    return special.softmax(separation * features, 1)


def test_scores_agree_with_scikit_learn():
    probabilities = simulate_probabilities(2, 1)
    confusion, predictions = compute_confusion_matrix(probabilities, LABELS), probabilities.argmax(1)
    assert np.array_equal(confusion, metrics.confusion_matrix(LABELS, predictions))
    expected = metrics.precision_recall_fscore_support(LABELS, predictions, average=None)
    np.testing.assert_allclose(compute_classification_report(probabilities, LABELS, range(5)).iloc[:, 1:5].T, expected)
    interval = stats.binomtest((predictions == LABELS).sum(), 3000).proportion_ci(method="wilson")
    assert compute_split_metrics("dig", probabilities, LABELS, LogLoss()) == pytest.approx(
        {
            "dig_accuracy": metrics.accuracy_score(LABELS, predictions),
            "dig_accuracy_low": interval.low,
            "dig_accuracy_high": interval.high,
            "dig_log_loss": metrics.log_loss(LABELS, probabilities),
            "dig_balanced_accuracy": metrics.balanced_accuracy_score(LABELS, predictions),
            "dig_macro_f1": metrics.f1_score(LABELS, predictions, average="macro"),
            "dig_auc": metrics.roc_auc_score(LABELS, probabilities, multi_class="ovr"),
            "dig_top3_accuracy": metrics.top_k_accuracy_score(LABELS, probabilities, k=3),
            "dig_rows": 3000,
        }
    )


@pytest.mark.parametrize("true_temperature", [0.3, 1, 2.5])
def test_fit_temperature_recovers_a_known_temperature(true_temperature):
    distorted = apply_temperature(simulate_probabilities(1.5, 1), 1 / true_temperature)
    assert fit_temperature(distorted, LABELS) == pytest.approx(true_temperature, rel=0.06)


def test_a_validation_set_without_errors_does_not_cause_overconfidence():
    labels = LABELS[:200]
    smoothed = 0.9 * np.eye(5)[labels] + 0.02
    assert 0.99 < apply_temperature(smoothed, fit_temperature(smoothed, labels)).max() < 0.999


def test_cross_calibration_of_a_row_is_independent_of_its_label():
    probabilities, changed_labels = simulate_probabilities(2, 1)[:50], LABELS[:50].copy()
    changed_labels[7] = probabilities[7].argmin()
    before, after = cross_calibrate(probabilities, LABELS[:50]), cross_calibrate(probabilities, changed_labels)
    assert np.array_equal(before[7], after[7])
    assert not np.array_equal(before[8], after[8])
    assert np.array_equal(before.argmax(1), probabilities.argmax(1))


@pytest.mark.parametrize("method", ["top-k", "greedy"])
def test_cross_fitted_weights_of_a_row_are_independent_of_its_label(method):
    labels, is_first_fold = LABELS[:500], np.arange(500) % CROSS_FIT_FOLD_COUNT == 0
    # The second member is confident in different labels on the first fold, and ordinary on the other folds.
    other_labels = np.where(is_first_fold, (labels + 1) % 5, labels)
    members = np.stack([simulate_probabilities(2, 1, labels), simulate_probabilities(2.4, 2, other_labels)])
    compute_weights = get_weighting_methods(1)[method]
    assert compute_weights(members, labels).tolist() != compute_weights(members, other_labels).tolist()
    assert np.array_equal(
        cross_fit_blend(members, labels, compute_weights)[is_first_fold],
        cross_fit_blend(members, other_labels, compute_weights)[is_first_fold],
    )


def test_top_k_weights_the_most_accurate_members_uniformly():
    members = np.stack([simulate_probabilities(separation, seed) for seed, separation in enumerate((1, 3, 0.5, 2))])
    assert compute_top_k_weights(members, LABELS, 2).tolist() == [0, 0.5, 0, 0.5]


def test_greedy_keeps_equal_members_and_drops_an_uninformative_member():
    equal_members = [simulate_probabilities(2, seed) for seed in range(3)]
    assert compute_greedy_weights(np.stack(equal_members), LABELS) == pytest.approx([1 / 3] * 3)
    assert (
        compute_greedy_weights(np.stack([*equal_members, simulate_probabilities(3, 9, LABELS[::-1])]), LABELS)[3] == 0
    )


def simulate_correlated_members(seed, noise_stds):
    """Like real members: highly accurate, with correlated errors."""
    rng = np.random.default_rng(seed)
    shared_logits = rng.normal(size=(len(LABELS), 5)) + 4.5 * np.eye(5)[LABELS]
    return np.stack(
        [special.softmax(2 * (shared_logits + rng.normal(0, std, shared_logits.shape)), 1) for std in noise_stds]
    )


@pytest.mark.parametrize("strong_count", [2, 4, 12])
def test_auto_weighting_keeps_the_strong_members_and_no_weak_one(strong_count):
    for seed in range(3):
        members = simulate_correlated_members(seed, [0.6] * strong_count + [2, 2.5, 3, 3])
        weights = choose_weighting(members, LABELS, "auto", 3).weights
        assert np.count_nonzero(weights[:strong_count]) >= 0.75 * strong_count
        assert not weights[strong_count:].any()


def test_greedy_keeps_equal_members_on_a_small_validation_set():
    labels = LABELS[:40]
    weights = [
        compute_greedy_weights(
            np.stack([simulate_probabilities(3, seed + index, labels) for index in range(4)]), labels
        )
        for seed in range(0, 40, 4)
    ]
    assert np.count_nonzero(weights) >= 0.8 * np.size(weights)


def test_auto_weighting_selects_top_k_only_where_it_outperforms_greedy():
    for seed in range(4):
        members = simulate_correlated_members(seed, [0.3, 0.3, 0.35, 0.6, 0.7, 0.8])
        weighting = choose_weighting(members, LABELS, "auto", 3)
        by_method = weighting.by_method
        assert weighting.method == ("top-k" if by_method["top-k"].outperforms(by_method["greedy"]) else "greedy")


def test_auto_weighting_is_never_significantly_worse_than_a_member():
    labels = LABELS[:60]
    for seed in range(10):
        members = np.stack(
            [
                simulate_probabilities(separation, seed + index, labels)
                for index, separation in enumerate((1, 1, 1, 1, 2.5))
            ]
        )
        selected = choose_weighting(members, labels, "auto", 3).predictions
        assert not any(
            compute_paired_difference(
                selected.losses, ValidationPredictions(member, labels).losses
            ).is_significantly_worse
            for member in members
        )


@pytest.mark.parametrize("method", ["auto", "greedy", "top-k"])
def test_blending_follows_the_metric_where_log_loss_disagrees(method):
    labels, rng = LABELS[:1000], np.random.default_rng(0)
    # The first member is right on 90% of the rows but has one confidence; the second is unsure between two classes
    # on 30% of the rows, where it is right half of the time.
    first = 0.9 * np.eye(5)[np.where(rng.random(1000) < 0.1, (labels + rng.integers(1, 5, 1000)) % 5, labels)] + 0.02
    fractions = np.where(rng.random(1000) < 0.3, rng.uniform(0.45, 0.55, 1000), 1)[:, None]
    second = fractions * np.eye(5)[labels] + (1 - fractions) * np.eye(5)[(labels + 1) % 5]
    members = np.stack([first, second])
    by_loss, by_accuracy = (choose_weighting(members, labels, method, 1, metric) for metric in (LogLoss(), Accuracy()))
    assert by_loss.by_member[1].log_loss < by_loss.by_member[0].log_loss
    assert by_accuracy.predictions.score >= Accuracy().score(first, labels) > Accuracy().score(second, labels)


def test_chance_level_is_detected_for_any_class_prior():
    assert (
        sum(is_above_chance(simulate_probabilities(3, seed, LABELS[::-1])[:100], LABELS[:100]) for seed in range(100))
        <= 3
    )
    assert is_above_chance(simulate_probabilities(1, 0)[:100], LABELS[:100])
    imbalanced_labels = (np.arange(1000) % 100 == 0).astype(int)
    assert not is_above_chance(np.tile([0.9, 0.1], (1000, 1)), imbalanced_labels)
    assert is_above_chance(np.eye(2)[imbalanced_labels], imbalanced_labels)


def test_coverage_table_rows_match_their_confidence_thresholds():
    probabilities = simulate_probabilities(2, 1)
    table = compute_accuracy_by_coverage(probabilities, LABELS)
    for row in table.itertuples():
        is_covered = probabilities.max(1) >= float(row.least_confidence)
        assert (row.answered, row.accuracy) == (
            is_covered.sum(),
            np.mean(probabilities[is_covered].argmax(1) == LABELS[is_covered]),
        )
    assert table["share_answered"][0] == 1
    assert table["accuracy"].iloc[-1] > table["accuracy"][0] + 0.1


def test_near_duplicates_exclude_exact_duplicates_and_distinct_images():
    images = load_mnist_digits()["train"][0]
    finder = NearDuplicateFinder(images, hash_images(images))
    noise = np.random.default_rng(0).integers(-1, 2, images[:200].shape)
    assert finder.mark_matches((images[:200] + noise).clip(0, 255).astype(np.uint8)).all()
    assert not finder.mark_matches(images).any()
    assert not finder.mark_matches(load_mnist_digits()["test"][0]).any()


def test_ranking_depends_on_errors_and_not_on_temperature():
    underconfident, less_accurate = apply_temperature(simulate_probabilities(3, 1), 8), simulate_probabilities(2, 2)
    assert LogLoss().score(underconfident, LABELS) > LogLoss().score(less_accurate, LABELS)
    assert (
        ValidationPredictions(underconfident, LABELS).sort_key < ValidationPredictions(less_accurate, LABELS).sort_key
    )


def test_paired_difference_matches_the_student_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 4))
    difference, interval = (
        compute_paired_difference(first, second),
        stats.ttest_rel(first, second).confidence_interval(),
    )
    assert (difference.mean - difference.margin, difference.mean + difference.margin) == pytest.approx(tuple(interval))


def test_duplicate_images_are_listed_with_label_conflicts():
    table = find_duplicate_images(np.array([5, 6, 5, 7, 6]), np.array(["a", "b", "a", "c", "x"]), None)
    assert table[["row", "first_row", "conflicting"]].values.tolist() == [[0, 0, 0], [1, 1, 1], [2, 0, 0], [4, 1, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_scores_and_intervals_match_scikit_learn_and_scipy_with_ties_and_unknown_labels(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet([1, 1, 1, 1, 0.01], 60).round(1)  # with ties, and a class that is never predicted
    labels = rng.choice([-1, 0, 1, 3, 4], 60)
    predictions, present_labels = probabilities.argmax(1), np.unique(labels)
    _, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predictions, labels=present_labels, average="macro", zero_division=0
    )
    auc = np.mean([metrics.roc_auc_score(labels == label, probabilities[:, label]) for label in present_labels[1:]])
    actual = compute_split_metrics("val", probabilities, labels, LogLoss())
    assert [actual[f"val_{name}"] for name in ("balanced_accuracy", "macro_f1", "auc")] == pytest.approx(
        [recall, f1, auc]
    )
    by_class = metrics.precision_recall_fscore_support(
        labels, predictions, labels=range(5), average=None, zero_division=0
    )
    report = compute_classification_report(probabilities, labels, range(5))
    np.testing.assert_allclose(report[["precision", "recall", "f1", "images"]].T, by_class)
    confusion = metrics.confusion_matrix(labels, predictions, labels=range(5))
    np.testing.assert_array_equal(compute_confusion_matrix(probabilities, labels), confusion)
    for count in (0, 7 + seed, 60):
        assert compute_wilson_interval(count, 60) == pytest.approx(
            stats.binomtest(count, 60).proportion_ci(method="wilson")
        )
    difference = compute_paired_difference(probabilities[:, 0], probabilities[:, 1])
    interval = stats.ttest_rel(probabilities[:, 0], probabilities[:, 1]).confidence_interval()
    assert (difference.mean - difference.margin, difference.mean + difference.margin) == pytest.approx(interval)
