"""The drift tests, on synthetic probabilities and OOD scores."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import fisher_exact

from digitlab.evaluation.drift import FALSE_ALARM_RATE, BatchComparison

UNIFORM = np.full(10, 0.1)
IMBALANCED = np.array([0.9, 0.08, 0.02])


def generate_rows(rng, row_count, prior=UNIFORM, margin=2.5, ood_offset=0):
    """Probabilities that are calibrated for a uniform prior, labels, and OOD scores whose mean depends on the class."""
    labels = rng.choice(len(prior), row_count, p=prior)
    logits = rng.normal(size=(row_count, len(prior)))
    logits[np.arange(row_count), labels] += margin
    return softmax(2.5 * logits, axis=1), labels, rng.normal(labels % 3 + ood_offset)


def list_detected(val, batch):
    comparison = BatchComparison(val[0], val[1], batch[0])
    tests = {
        "confidence": comparison.compare_confidence(),
        "classes": comparison.compare_predicted_classes(),
        "ood": comparison.compare_ood_scores(val[2], val[1], batch[2]),
    }
    return [statistic for statistic, test in tests.items() if test.is_detected()]


@pytest.mark.parametrize(
    ("val_size", "size", "prior"),
    [
        (10, 2000, UNIFORM),
        (1000, 20, UNIFORM),
        (300, 300, UNIFORM),
        (300, 300, IMBALANCED),
        (50, 100, np.full(40, 0.025)),
    ],
)
def test_the_false_alarm_rate_holds_for_any_sizes_and_prior(val_size, size, prior):
    rng = np.random.default_rng(0)
    alarms = [
        bool(list_detected(generate_rows(rng, val_size, prior), generate_rows(rng, size, prior))) for _ in range(100)
    ]
    assert np.mean(alarms) <= FALSE_ALARM_RATE


def test_tied_values_raise_no_alarm():
    rng = np.random.default_rng(0)

    def generate_tied_rows(row_count):
        probabilities, labels, scores = generate_rows(rng, row_count)
        return softmax(np.round(3 * probabilities), axis=1), labels, np.sign(scores)

    assert not any(list_detected(generate_tied_rows(200), generate_tied_rows(300)) for _ in range(30))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"margin": 0.5}, ["confidence"]),
        ({"ood_offset": 1.5}, ["ood"]),
        ({"prior": np.eye(10)[2]}, ["classes"]),
        ({"prior": np.array([0, *[1] * 9]) / 9}, ["classes"]),
        ({"margin": 4}, []),
    ],
)
def test_a_drift_type_is_detected_only_by_its_statistic(change, expected):
    rng = np.random.default_rng(0)
    assert list_detected(generate_rows(rng, 3000), generate_rows(rng, 300, **change)) == expected


def test_a_negligible_difference_is_no_drift_even_in_a_huge_batch():
    rng = np.random.default_rng(0)
    prior = np.array([0.11, 0.09] * 5)
    assert list_detected(generate_rows(rng, 30_000), generate_rows(rng, 30_000, prior, 2.4, 0.1)) == []


def test_a_small_change_in_saturated_confidences_is_no_drift():
    labels = np.arange(500) % 2
    val, batch = (np.abs(np.eye(2)[labels] - error) for error in (0.001, 0.005))
    assert not BatchComparison(val, labels, batch).compare_confidence().is_detected()


def test_the_class_test_is_fishers_exact_test_and_accepts_the_training_prior():
    val_labels, labels = np.repeat([0, 1], [90, 10]), np.repeat([0, 1], [140, 60])
    comparison = BatchComparison(np.eye(2)[val_labels], val_labels, np.eye(2)[labels])
    test = comparison.compare_predicted_classes()
    assert test.p_value == pytest.approx(4 * fisher_exact([[60, 140], [10, 90]], "greater").pvalue)
    assert (test.is_detected(), test.class_index, test.observed, test.expected) == (True, 1, 0.3, 0.1)
    assert not comparison.compare_predicted_classes(np.array([0.75, 0.25])).is_detected()
