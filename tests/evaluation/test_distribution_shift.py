"""Distribution shift detection, on synthetic probabilities."""

import numpy as np
import pytest
from scipy.special import softmax

from digitlab.adaptation.distribution_shift import measure_shift

UNIFORM = np.full(10, 0.1)
ONE_OVERSAMPLED = np.array([5, *[1] * 9]) / 14
THREE_ABSENT = np.array([0, 0, 0, *[1] * 7]) / 7


def generate_predictions(row_count, prior=UNIFORM, margin=4.5, seed=0):
    """Returns probabilities and true labels. `margin`, a scalar or one per class, is added to the true logit."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(prior), row_count, p=prior)
    logits = rng.normal(size=(row_count, len(prior)))
    logits[np.arange(row_count), labels] += np.broadcast_to(margin, len(prior))[labels]
    return softmax(logits, axis=1).astype(np.float32), labels


def measure_synthetic_shift(row_count, prior=UNIFORM, margin=4.5, val_margin=4.5, val_row_count=4000, seed=1):
    return measure_shift(
        *generate_predictions(val_row_count, margin=val_margin),
        generate_predictions(row_count, prior, margin, seed)[0],
        UNIFORM,
    )


@pytest.mark.parametrize("row_count", [500, 5000])
@pytest.mark.parametrize("prior", [UNIFORM, ONE_OVERSAMPLED, THREE_ABSENT])
def test_in_distribution_images_are_not_shifted_under_any_class_prior(row_count, prior):
    shifts = [measure_synthetic_shift(row_count, prior, seed=seed) for seed in range(1, 11)]
    assert not any(shift.is_shifted or shift.skip_reason for shift in shifts)


@pytest.mark.parametrize("prior", [UNIFORM, ONE_OVERSAMPLED, THREE_ABSENT])
def test_lower_confidence_is_a_shift_under_any_class_prior(prior):
    shift = measure_synthetic_shift(5000, prior, margin=3.8)
    assert shift.is_shifted
    assert shift.low_confidence_fraction > 2 * shift.expected_low_confidence_fraction
    assert shift.skip_reason is None


def test_oversampling_a_hard_class_is_not_a_shift():
    margin = [3.5, *[5.5] * 9]
    val, split = generate_predictions(4000, margin=margin), generate_predictions(5000, ONE_OVERSAMPLED, margin, 1)
    assert np.mean(split[0].max(1) < np.quantile(val[0].max(1), 0.02)) > 0.05
    assert not measure_shift(*val, split[0], UNIFORM).is_shifted


def test_a_small_validation_set_gives_no_false_positive():
    split_probabilities = generate_predictions(5000)[0]
    assert not any(
        measure_shift(*generate_predictions(30, seed=seed), split_probabilities, UNIFORM).is_shifted
        for seed in range(1, 41)
    )


@pytest.mark.parametrize("margin", [4.5, 3.5])
def test_class_prior_is_set_only_if_the_split_matches_the_training_prior(margin):
    assert np.array_equal(measure_synthetic_shift(5000, UNIFORM, margin).class_prior, UNIFORM)
    assert measure_synthetic_shift(5000, ONE_OVERSAMPLED, margin).class_prior is None
    assert measure_synthetic_shift(5000, THREE_ABSENT, margin).class_prior is None


def test_the_split_is_compared_with_a_nonuniform_training_prior():
    val = generate_predictions(4000, ONE_OVERSAMPLED)
    assert (
        measure_shift(*val, generate_predictions(5000, ONE_OVERSAMPLED, seed=1)[0], ONE_OVERSAMPLED).class_prior
        is not None
    )
    assert measure_shift(*val, generate_predictions(5000, UNIFORM, seed=1)[0], ONE_OVERSAMPLED).class_prior is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"row_count": 1}, "too few"),
        ({"row_count": 200}, "too few"),
        ({"row_count": 5000, "margin": 2, "val_margin": 2}, "needs a validation accuracy"),
        ({"row_count": 5000, "margin": 0}, "shift is too large"),
        ({"row_count": 5000, "prior": np.eye(10)[3]}, "one class"),
    ],
)
def test_skip_reason_names_the_failed_condition(options, reason):
    assert reason in measure_synthetic_shift(**options).skip_reason


def test_one_hot_probabilities_show_no_shift():
    labels = np.arange(400) % 2
    one_hot = np.eye(2)[labels]
    shift = measure_shift(one_hot, labels, one_hot, np.full(2, 0.5))
    assert (shift.is_shifted, shift.low_confidence_fraction, shift.skip_reason) == (False, 0, None)
