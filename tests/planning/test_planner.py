"""The planner's pure functions, over simulated machines and datasets."""

import itertools
from dataclasses import replace

import pytest

from digitlab.config.image_profile import ImageProfile
from digitlab.config.recipes import CNN_RECIPES
from digitlab.data.shape import Shape
from digitlab.planning import probes
from digitlab.planning.cost import count_forward_flops, count_training_flops, count_training_images
from digitlab.planning.networks import (
    NetworkPlan,
    Throughput,
    estimate_min_adaptation_seconds,
    estimate_remaining_seconds,
    plan_scaled_networks,
    plan_training_lengths,
)
from digitlab.planning.pipeline import estimate_final_seconds, plan_preset, plan_time_limit, plan_trial_count
from digitlab.planning.workload import Workload

PHOTOGRAPHS = ImageProfile("photographs", "none", False, 32)
WORKLOADS = {
    "digits": Workload(ImageProfile(), Shape(1, 28, 28), 10, 54_000, 6000, 10_000),
    "shifted scans": Workload(ImageProfile("scans"), Shape(1, 28, 28), 10, 54_000, 6000, 15_000, 5000),
    "objects": Workload(ImageProfile("objects", "black", False), Shape(1, 28, 28), 10, 54_000, 6000, 10_000),
    "photographs": Workload(PHOTOGRAPHS, Shape(3, 32, 32), 10, 45_000, 5000, 10_000),
    "few photographs": Workload(replace(PHOTOGRAPHS, side_length=64), Shape(3, 56, 72), 102, 918, 102, 1000),
}
# Workers, FLOP/s of the whole machine, seconds of overhead in a step, and whether it has GPUs.
MACHINES = {
    "one core": (1, 3e10, 4e-3, False),
    "laptop": (4, 2e11, 3e-3, False),
    "server": (64, 3e12, 3e-3, False),
    "T4": (1, 1e13, 1e-3, True),
    "two T4": (2, 2e13, 1e-3, True),
    "H100": (1, 2e14, 4e-4, True),
    "eight H100": (8, 1.6e15, 4e-4, True),
}


def simulate_machine(name, workload):
    worker_count, flops_per_second, step_seconds, is_gpu = MACHINES[name]

    def get_image_seconds(recipe, concurrency):
        fraction = 1 / worker_count if is_gpu else min(1 / concurrency, 8 / worker_count)
        flops = 3 * count_forward_flops(recipe, workload.shape, workload.class_count)
        return flops / (fraction * flops_per_second) + step_seconds / min(recipe.batch_size, workload.row_count)

    return Throughput(get_image_seconds, worker_count, is_gpu)


def count_total_flops(plan, workload):
    terms = workload.shape, workload.row_count, workload.class_count
    return sum(count_training_flops(recipe, *terms) for recipe in plan.recipes)


@pytest.mark.parametrize(("machine", "dataset"), list(itertools.product(MACHINES, WORKLOADS)))
@pytest.mark.slow
def test_a_plan_fills_its_time_and_buys_more_with_more(machine, dataset):
    workload = WORKLOADS[dataset]
    throughput, previous_flops = simulate_machine(machine, workload), 0
    for seconds in (100, 400, 1600, 6400):
        plan = plan_scaled_networks(seconds, workload, throughput)
        assert plan == plan_scaled_networks(seconds, workload, throughput)
        assert plan.seconds <= 1.05 * seconds
        flops = count_total_flops(plan, workload)
        if plan.seconds < 0.85 * seconds:  # only if a limit ten times as long would buy little more
            assert count_total_flops(plan_scaled_networks(10 * seconds, workload, throughput), workload) < 2 * flops
        assert flops > previous_flops * (0.9 if plan.is_saturated else 1.5)
        previous_flops = flops


@pytest.mark.parametrize("dataset", ["digits", "photographs"])
def test_a_faster_machine_gets_larger_networks(dataset):
    workload = WORKLOADS[dataset]
    plans = [plan_scaled_networks(120, workload, simulate_machine(name, workload)) for name in ("laptop", "T4", "H100")]
    laptop, t4, h100 = (count_forward_flops(plan.recipes[0], workload.shape, workload.class_count) for plan in plans)
    assert 2 * laptop < t4 <= h100


@pytest.mark.parametrize(("machine", "gpu_count"), [("two T4", 2), ("eight H100", 8)])
def test_no_gpu_is_left_idle(machine, gpu_count):
    workload = WORKLOADS["photographs"]
    assert plan_scaled_networks(30, workload, simulate_machine(machine, workload)).concurrency == gpu_count


def test_a_named_recipe_is_shortened_but_never_lengthened():
    workload, recipe = WORKLOADS["digits"], CNN_RECIPES["default"]
    throughput = simulate_machine("one core", workload)
    long_plan, short_plan = (
        plan_training_lengths(seconds, workload, throughput, [recipe], can_lengthen=False) for seconds in (10_000, 20)
    )
    assert long_plan.recipes == [recipe]
    assert long_plan.is_saturated
    assert short_plan.seconds == pytest.approx(20, rel=0.1)
    assert count_training_images(short_plan.recipes[0], 54_000) < count_training_images(recipe, 54_000)


@pytest.mark.parametrize("seconds", [100, 400, 1600])
def test_adaptation_still_fits_after_members_that_end_at_their_deadline(seconds):
    workload = WORKLOADS["shifted scans"]
    throughput = simulate_machine("laptop", workload)
    plan = plan_scaled_networks(seconds, workload, throughput)
    blending_seconds = 2 * workload.logging_seconds
    seconds_left = plan.adaptation_seconds + estimate_final_seconds(workload) - blending_seconds
    assert estimate_min_adaptation_seconds(plan.recipes, workload, throughput) < seconds_left


def test_optional_steps_are_added_as_the_limit_grows():
    workload = WORKLOADS["digits"]
    steps = [plan_time_limit(seconds, workload, False, 9).steps for seconds in (30, 100, 400, 3000)]
    assert [sorted(names) for names in steps[:2]] == [[], ["cnn"]]
    assert steps[2]["baseline"]["max_rows"] < workload.row_count
    assert steps[3] == {"explore": {}, "cnn": {"recipe": "sprint"}, "baseline": {}}
    assert "baseline" not in plan_time_limit(10**5, WORKLOADS["photographs"], False, 9).steps
    assert [plan_trial_count(seconds, 10) for seconds in (100, 400, 10**5)] == [0, 10, 40]


def test_presets_size_the_ensemble_by_time_on_a_gpu_and_run_baselines_beside_it():
    cpu_plan, gpu_plan = (plan_preset("standard", WORKLOADS["digits"], is_gpu) for is_gpu in (False, True))
    assert cpu_plan.steps["ensemble"]["members"] == 6
    assert "ensemble" not in gpu_plan.steps
    assert (cpu_plan.has_background_baselines, gpu_plan.has_background_baselines) == (False, True)
    photograph_steps = plan_preset("standard", WORKLOADS["photographs"], False).steps
    assert photograph_steps["baseline"]["max_rows"] < 45_000
    assert "mlp" not in photograph_steps


def test_screening_climbs_the_ladders_that_validation_favors():
    (small, medium, large, base), (mobile, larger_mobile) = ladders = probes.list_ladders(None)
    assert probes.list_next_candidates(ladders, [], [], 9000) == [small, mobile]
    assert probes.list_next_candidates(ladders, [small, mobile], [small], 9000) == [medium]
    assert probes.list_next_candidates(ladders, [small, mobile], [mobile, small], 9000) == [larger_mobile, medium]
    assert probes.list_next_candidates(ladders, [small, mobile, medium], [small], 9000) == []
    tried = [small, mobile, medium, large]
    assert [probes.list_next_candidates(ladders, tried, [large], budget) for budget in (9000, 10**5)] == [[], [base]]


def test_time_goes_to_the_family_that_validation_favors():
    assert [probes.choose_probe_fraction(error, 0.4) for error in (0.1, 0.35, 0.5)] == [1, 0.5, 0]
    candidate, workload = probes.list_ladders(None)[0][0], WORKLOADS["few photographs"]
    epochs = [probes.plan_fine_tuning_epochs(candidate, 0.3, budget, workload) for budget in (5000, 20_000, 10**6)]
    assert epochs == [0, 5, 20]
    assert probes.plan_fine_tuning_epochs(candidate, 0.005, 10**6, workload) == 0


@pytest.mark.parametrize(
    ("training_seconds", "expected"), [([90], 340), ([90, 90], 340), ([140, 140], 510), ([40] * 5, 70), ([90] * 8, 40)]
)
def test_the_remaining_time_follows_the_speed_of_the_finished_networks(training_seconds, expected):
    times = {"seconds": 440, "min_seconds": 0, "adaptation_seconds": 40, "finishing_seconds": 10}
    plan = NetworkPlan([CNN_RECIPES["default"]] * 8, **times, concurrency=2, is_saturated=False)
    assert estimate_remaining_seconds(plan, training_seconds) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("machine", "has_unlabeled_rows", "expected"), [("laptop", False, 0.5), ("laptop", True, 0), ("T4", False, 0)]
)
def test_large_networks_get_progressive_resizing_only_on_a_cpu_without_pseudo_labels(
    machine, has_unlabeled_rows, expected
):
    workload = replace(WORKLOADS["photographs"], has_unlabeled_rows=has_unlabeled_rows)
    plan = plan_scaled_networks(3000, workload, simulate_machine(machine, workload))
    assert {recipe.low_resolution for recipe in plan.recipes} == {expected}
    assert plan.seconds == pytest.approx(3000, rel=0.05)
