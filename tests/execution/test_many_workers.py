"""The trial loop on many workers, with a cheap objective in place of training."""

import heapq
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import optuna
import pytest

from digitlab.config.recipes import CNN_RECIPES
from digitlab.execution import executor
from digitlab.models.network_families import create_network_family
from digitlab.tuning.spaces import SPACES
from digitlab.tuning.study import create_sampler


def compute_objective(trial, optimum):
    """A convex function on the default search space, with minimum 0."""
    recipe = CNN_RECIPES["default"]
    SPACES["default"].sample_recipe(recipe, trial, create_network_family(recipe).get_search_space())
    params = trial.params
    log_params = np.log([params["learning_rate"], params["muon_rate"], params["augment_strength"]])
    return (
        np.sum((log_params - optimum) ** 2) + 0.1 * abs(params["width"] - 1.5) + 0.1 * abs(params["extra_layers"] - 1)
    )


def simulate_search(sampler, trial_count, worker_count, seed, monkeypatch):
    """Returns the best loss. Trial durations vary on a simulated clock, so that the result is deterministic."""
    rng = np.random.default_rng(seed)
    optimum = rng.uniform([-1, -0.6, -0.8], [1, 0.8, 0.3])
    study, completions, now = optuna.create_study(), [], 0

    def submit_trials():
        for number in range(trial_count):
            study.sampler = sampler(seed, number, True)
            trial, future = study.ask(), Future()
            future.set_result(compute_objective(trial, optimum))
            heapq.heappush(completions, (now + rng.uniform(0.7, 1.3), trial.number, future))
            yield trial, future

    def wait(*arguments):
        nonlocal now
        now, _, future = heapq.heappop(completions)
        return SimpleNamespace(done=[future])

    monkeypatch.setattr(executor, "wait", wait)
    for trial, future in executor.iterate_completed(worker_count, submit_trials()):
        study.tell(trial, future.result())
    return study.best_value


@pytest.mark.parametrize(("trial_count", "worker_count", "seed_count"), [(20, 10, 60), (200, 100, 5)])
@pytest.mark.slow
def test_parallel_tpe_search_reaches_a_lower_loss_than_random_search(
    trial_count, worker_count, seed_count, monkeypatch
):
    def create_random_sampler(seed, number, _):
        return create_sampler(seed * trial_count + number, 0, True)

    tpe_loss, random_loss = (
        np.mean([simulate_search(sampler, trial_count, worker_count, seed, monkeypatch) for seed in range(seed_count)])
        for sampler in (create_sampler, create_random_sampler)
    )
    print(f"mean best loss: {tpe_loss:.3f}, and {random_loss:.3f} at random")
    assert tpe_loss < 0.95 * random_loss


def test_a_slow_trial_does_not_block_other_workers():
    others_finished = threading.Event()
    completion_order = []
    with ThreadPoolExecutor(3) as thread_pool:
        submissions = ((number, thread_pool.submit(others_finished.wait, 0 if number else 60)) for number in range(20))
        for number, _ in executor.iterate_completed(3, submissions):
            completion_order.append(number)
            if len(completion_order) == 19:
                others_finished.set()
    assert completion_order[-1] == 0
