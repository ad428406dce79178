"""A registered model's write-once key-value journal, stored as the params of a dedicated MLflow run."""

from itertools import batched

from mlflow import MlflowException
from mlflow.entities import Param

from digitlab.tracking import tags
from digitlab.tracking.client import create_client, get_or_create_experiment, is_not_found
from digitlab.tracking.store import Store, lock_database_creation

_EXPERIMENT_NAME = "digitlab-promotions"
_PARAM_BATCH_SIZE = 100


class Journal:
    """If the journal's run was deleted, creates a new run and copies the entries that are still readable."""

    def __init__(self, store: Store, name: str) -> None:
        self._client = create_client(store)
        self._name = name
        with lock_database_creation(store.uri):
            self._run_id = self._get_current_run_id() or ""
            entries, is_active = self._read_run_state()
            if not is_active:
                self._run_id = self._create_run(entries)

    def read(self) -> dict[str, str]:
        return dict(self._client.get_run(self._run_id).data.params)

    def write_once(self, key: str, value: str) -> bool:
        """Returns False if `key` already has another value, or if another process replaced the journal's run."""
        try:
            self._client.log_param(self._run_id, key, value, synchronous=True)
        except MlflowException:
            if key not in self.read():
                raise
            return False
        return self._get_current_run_id() == self._run_id

    def _get_current_run_id(self) -> str | None:
        return self._client.get_registered_model(self._name).tags.get(tags.ALIAS_HISTORY)

    def _read_run_state(self) -> tuple[dict[str, str], bool]:
        """Returns the run's params and whether the run is active."""
        if not self._run_id:
            return {}, False
        try:
            run = self._client.get_run(self._run_id)
        except MlflowException as error:
            if is_not_found(error):
                return {}, False
            raise
        return dict(run.data.params), run.info.lifecycle_stage == "active"

    def _create_run(self, entries: dict[str, str]) -> str:
        client = self._client
        experiment_id = get_or_create_experiment(client, _EXPERIMENT_NAME).experiment_id
        run_id: str = client.create_run(experiment_id, run_name=f"promotions of {self._name}").info.run_id
        for batch in batched(entries.items(), _PARAM_BATCH_SIZE):
            client.log_batch(run_id, params=[Param(*entry) for entry in batch])
        client.set_terminated(run_id)
        if (current_run_id := self._get_current_run_id()) and current_run_id != self._run_id:
            return current_run_id
        client.set_registered_model_tag(self._name, tags.ALIAS_HISTORY, run_id)
        return run_id
