"""Optuna studies in SQLite or PostgreSQL. Only the search's main process writes to a study; workers never do."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.dataset import Dataset
from digitlab.errors import DigitlabError
from digitlab.evaluation.metrics import METRICS, LogLoss, Metric
from digitlab.tracking.connection import validate_reachable
from digitlab.tracking.formats import FORMAT_VERSION, validate_format
from digitlab.tracking.legacy_formats import compute_format_2_identity, is_legacy_format
from digitlab.tracking.liveness import is_orphan
from digitlab.tracking.records import find_runs
from digitlab.tracking.store import Store, build_sqlite_uri
from digitlab.tuning.locks import LOCK_POLL_SECONDS, create_lock, hold_setup_lock
from digitlab.tuning.storage import open_storage

RANDOM_TRIALS = 5
_DEFAULT_TERMS = {"metric": LogLoss.name}  # of a study that was created before these terms existed


def get_storage_url(store: Store) -> str:
    """Read from the environment, not an option, because the URL may contain a password and options are logged."""
    return os.environ.get("DIGITLAB_STUDY_STORAGE") or build_sqlite_uri(store.root_directory / "studies" / "optuna.db")


def get_recipe_path(store: Store, study: str) -> Path:
    escaped_name = re.sub(r"[^\w.-]", lambda match: f"%{ord(match[0]):02x}", study)
    return store.root_directory / "studies" / f"{escaped_name}.yaml"


class Study:
    def __init__(self, store: Store, name: str, create: bool, metric: Metric = LogLoss()) -> None:
        """`metric` gives the direction of a new study."""
        self.store, self.name = store, name
        self._url = get_storage_url(store)
        validate_reachable(self._url)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._ownership_lock = create_lock(self._url, f"study {name}")
        self._run_id: str | None = None
        with hold_setup_lock(self._url):
            self._storage = open_storage(self._url)
            if not create and name not in optuna.get_all_study_names(self._storage):
                raise DigitlabError(f"there is no study {name!r} in {self._url}")
            self.optuna = optuna.create_study(
                study_name=name, storage=self._storage, direction=get_direction(metric), load_if_exists=True
            )
        if terms := self.optuna.user_attrs.get("terms"):
            validate_format(f"the study {name!r}", terms["format"])

    @property
    def uid(self) -> str:
        return str(self.optuna.user_attrs["uid"])

    @property
    def metric(self) -> Metric:
        return METRICS[(_DEFAULT_TERMS | self.optuna.user_attrs.get("terms", {}))["metric"]]()

    def validate_terms(self, terms: Mapping[str, Any]) -> None:
        """Stores `terms` in a new study. Raises if an existing study was created with different values."""
        with hold_setup_lock(self._url):
            if "terms" not in self.optuna.user_attrs:
                if self.optuna.trials:
                    raise DigitlabError(f"the study {self.name!r} was not created by digitlab; choose another --study")
                self.optuna.set_user_attr("uid", uuid.uuid4().hex)
                self.optuna.set_user_attr("terms", {"format": FORMAT_VERSION, **terms})
                return
        stored = _DEFAULT_TERMS | self.optuna.user_attrs["terms"]
        if changed := [name for name, value in terms.items() if stored.get(name, value) != value]:
            raise DigitlabError(
                f"the study {self.name!r} was created with different {changed[0]}; choose another --study"
            )

    def validate_data(self, dataset: Dataset) -> None:
        """Raises if the study used other data. In formats 1 and 2, the dataset hash depended on the image size."""
        terms = self.optuna.user_attrs.get("terms", {"format": FORMAT_VERSION})
        is_resized = is_legacy_format(terms["format"]) and terms["data"] != dataset.identity
        if not (is_resized and terms["data"] == compute_format_2_identity(dataset, dataset.shape)):
            self.validate_terms(get_data_terms(dataset))

    def claim(self, run_id: str, on_wait: Callable[[str], None]) -> None:
        """Blocks while another search owns the study and its running trials.

        The lock excludes searches with any tracking store. The owning run's status covers a database restart,
        which releases the lock.
        """
        reported_owner = None
        while True:
            with contextlib.ExitStack() as stack:
                stack.callback(self.release)
                is_locked = self._ownership_lock.try_acquire()
                owner_run_id = self._read_owner_run_id()
                if is_locked and not self._is_running(owner_run_id):
                    self.optuna.set_user_attr("holder", run_id)
                    self._run_id = run_id
                    stack.pop_all()
                    return
            if owner_run_id != reported_owner:
                on_wait(reported_owner := str(owner_run_id))
            time.sleep(2)

    def validate_ownership(self) -> None:
        """Reacquires a lock that was lost with its connection. Raises if another search has claimed the study since."""
        while not self._ownership_lock.try_acquire() and self._read_owner_run_id() == self._run_id:
            time.sleep(LOCK_POLL_SECONDS)
        if (owner_run_id := self._read_owner_run_id()) != self._run_id:
            raise DigitlabError(
                f"run {owner_run_id} took over the study {self.name!r} while its database was unreachable"
            )

    def release(self) -> None:
        self._ownership_lock.release()

    def _read_owner_run_id(self) -> str | None:
        owner_run_id: str | None = self.optuna.user_attrs.get("holder")
        return owner_run_id

    def _is_running(self, run_id: str | None) -> bool:
        running_runs = find_runs(self.store, "RUNNING", {}, all_experiments=True)
        return any(run.id == run_id and not is_orphan(run) for run in running_runs)

    def iterate_trials(
        self, trial_count: int, seed: int, first_params: Mapping[str, Any] | None
    ) -> Iterator[optuna.Trial]:
        """Yields interrupted trials with their original numbers and values, then new trials up to `trial_count`."""
        study_id = self._storage.get_study_id_from_name(self.name)
        for trial in self.optuna.get_trials(False, [TrialState.RUNNING]):
            self.validate_ownership()
            self.optuna.sampler = create_sampler(seed, trial.number, bool(first_params))
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
            yield optuna.Trial(self.optuna, trial_id)
        if first_params and not self.optuna.trials:
            self.optuna.enqueue_trial(dict(first_params))
        while (
            number := sum(trial.state != TrialState.WAITING for trial in self.optuna.get_trials(False))
        ) < trial_count:
            self.validate_ownership()
            self.optuna.sampler = create_sampler(seed, number, bool(first_params))
            yield self.optuna.ask()

    def get_finished_trials(self) -> list[FrozenTrial]:
        return self.optuna.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL])

    def get_best_trials(self) -> list[FrozenTrial]:
        complete_trials = self.optuna.get_trials(False, [TrialState.COMPLETE])
        if not complete_trials:
            raise DigitlabError(f"the study {self.name!r} has no complete trial")
        metric = self.metric
        return sorted(
            complete_trials,
            key=lambda trial: (metric.convert_to_loss(trial.values[0]), trial.user_attrs.get("log_loss", 0)),
        )


def get_direction(metric: Metric) -> Literal["minimize", "maximize"]:
    return "maximize" if metric.higher_is_better else "minimize"


def create_sampler(seed: int, trial_number: int, has_enqueued_trial: bool) -> optuna.samplers.BaseSampler:
    """Seeds each trial separately, so that a resumed study does not resample its first trials."""
    seed = (seed * 100_003 + trial_number) % 2**32
    if trial_number < RANDOM_TRIALS + has_enqueued_trial:
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=2, constant_liar=True)


def get_data_terms(dataset: Dataset) -> dict[str, str]:
    return {"data": dataset.identity, "groups": dataset.grouping}


def get_trial_recipe(trial: FrozenTrial) -> NetworkRecipe:
    """The trial's settings at the recipe's full length."""
    return NetworkRecipe(**trial.user_attrs["recipe"])


def get_effective_params(trial: FrozenTrial) -> dict[str, Any]:
    """The values that the trial trained with. `trial.params` may hold multipliers under the same names."""
    recipe = trial.user_attrs.get("recipe", {})
    return {name: recipe.get(name, value) for name, value in trial.params.items()}
