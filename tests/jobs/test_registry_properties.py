"""Property test: after any sequence of user actions, the champion loads and was replaced only through the gate."""

import contextlib
import os
import random
import shutil

import mlflow
import numpy as np
import pytest
from harness import collect_garbage, fail_reads, list_runs, use_workspace
from mlflow import MlflowClient
from mlflow.utils.file_utils import local_file_uri_to_path
from sample_data import build_table_rows, load_small_digits, write_rows

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NAME, SECOND_NAME = "digitlab-data", "digitlab-parity"


class SimulatedUser:
    """Each method in `ACTIONS` is one user action."""

    def __init__(self, seed, directory):
        self.random = random.Random(seed)
        self.directory = directory
        self.rows, self.labels = list(range(400)), LABELS.copy()
        self.move_count = 0
        self._write_data()

    def train_model(self):
        options = {"max_rows": self.random.choice([40, 100, 0]), "neighbors": self.random.choice([1, 3, 9])}
        size = self.random.choice([None, None, 4, 6, 12])
        return digitlab.baseline(model="knn", grid_rows=60, size=size, threads=1, **options).run_id

    def add_rows(self):
        self.rows += range(self.rows[-1] + 1, min(self.rows[-1] + self.random.randint(2, 150), len(LABELS)))
        self._write_data()

    def remove_and_relabel_rows(self):
        del self.rows[: self.random.randint(0, 30)]
        self.labels[self.random.choice(self.rows)] = self.random.randrange(10)
        self._write_data()

    def promote(self):
        before = self.get_champion_number()
        is_named = before is None or self.random.random() < 0.75
        result = digitlab.promote(model=self.train_model() if is_named else None)
        after = self.get_champion_number()
        assert result.promoted == (after != before)
        if result.promoted and before:
            gain, standard_error = self._measure_accuracy_gain(before, after)
            assert result.metrics["promotion/difference"] <= -result.metrics["promotion/standard_error"] < 0
            assert gain > -2 * standard_error

    def promote_second_task(self):
        """Promotes a parity classifier that is trained on the same images."""
        write_rows(
            self.directory / "parity" / "train.csv", build_table_rows(IMAGES[self.rows], self.labels[self.rows] % 2)
        )
        name = self.random.choice([None, "parity"])
        run_id = digitlab.baseline("parity", model="knn", grid_rows=60, name=name, threads=1).run_id
        assert digitlab.promote(model=run_id).version.startswith(f"models:/{SECOND_NAME}/")

    def promote_during_read_errors(self):
        version = MlflowClient().get_model_version_by_alias(NAME, "champion")
        directory = local_file_uri_to_path(MlflowClient().get_model_version_download_uri(NAME, version.version))
        run_id, error = (
            self.train_model(),
            self.random.choice([PermissionError(13, "Permission denied"), MemoryError()]),
        )
        with fail_reads(directory, error), pytest.raises(digitlab.DigitlabError, match="cannot be read"):
            digitlab.promote(model=run_id)

    def export_champion(self):
        assert digitlab.export("data").model_uri == f"models:/{NAME}/{self.get_champion_number()}"

    def roll_back(self):
        with contextlib.suppress(SystemExit):  # there may be no earlier champion
            main(["rollback", "--data", "data"])

    def delete_entities(self):
        client = MlflowClient()
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        versions = client.search_model_versions(f"name = '{NAME}'")
        other_versions = [version for version in versions if version.version != self.get_champion_number()]
        choices = [
            (
                client.delete_run,
                [run.info.run_id for experiment in experiments for run in list_runs(experiment=experiment)],
            ),
            (client.delete_logged_model, [model.model_id for model in client.search_logged_models(experiments)]),
            (lambda version: client.delete_model_version(NAME, version.version), other_versions),
            (client.delete_experiment, experiments if len(experiments) > 1 else []),
        ]
        for delete_entity, entities in self.random.sample(choices, 2):
            for entity in self.random.sample(entities, (len(entities) + 1) // 2):
                with contextlib.suppress(mlflow.MlflowException):  # it may have been deleted with its experiment
                    delete_entity(entity)

    def purge_deleted(self):
        collect_garbage()

    def clean_store(self):
        main(["clean", "--yes"])

    def move_store(self):
        self.move_count += 1
        self.directory = shutil.move(self.directory, self.directory.with_name(f"store {self.move_count}"))
        os.chdir(self.directory)
        main(["clean"])

    def get_champion_number(self):
        models = {model.name: model for model in MlflowClient().search_registered_models()}
        assert set(models) <= {NAME, SECOND_NAME}
        return models[NAME].aliases.get("champion") if models else None

    def _measure_accuracy_gain(self, before, after):
        """Returns the mean accuracy gain and its standard error, on images outside every revision of the dataset."""
        is_correct = [
            mlflow.pyfunc.load_model(f"models:/{NAME}/{number}").predict(IMAGES[-300:])["label"] == LABELS[-300:]
            for number in (before, after)
        ]
        gains = is_correct[1].astype(int) - is_correct[0]
        return gains.mean(), max(gains.sem(), 0.02)

    def _write_data(self):
        write_rows(self.directory / "data" / "train.csv", build_table_rows(IMAGES[self.rows], self.labels[self.rows]))


ACTIONS = (
    ["promote"] * 4
    + ["delete_entities"] * 2
    + ["train_model", "add_rows", "remove_and_relabel_rows", "roll_back", "purge_deleted", "clean_store", "move_store"]
    + ["promote_second_task", "promote_during_read_errors", "export_champion"]
)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_champion_always_loads_and_is_replaced_only_through_the_gate(seed, tmp_path, empty_store):
    (directory := tmp_path / "store").mkdir()
    with use_workspace(directory, empty_store):
        user = SimulatedUser(seed, directory)
        user.promote()
        for action in user.random.sample(ACTIONS * 2, 2 * len(ACTIONS)):
            print("action:", action)
            before = user.get_champion_number()
            getattr(user, action)()
            assert action in ("promote", "roll_back") or user.get_champion_number() == before
            predictions = mlflow.pyfunc.load_model(f"models:/{NAME}@champion").predict(IMAGES[-100:])
            assert np.mean(predictions["label"] == LABELS[-100:]) > 0.3
