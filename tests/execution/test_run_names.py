"""Run names are true, short enough for the runs table, and differ where the models do."""

from digitlab.config.options import Cnn, Ensemble
from digitlab.execution.run_names import build_ensemble_name, build_run_name, format_recipe_name
from digitlab.tracking.records import build_run_record
from digitlab.tracking.ui import MAX_RUN_NAME_LENGTH


def build_member(name, family="cnn", recipe="default"):
    return build_run_record(
        name, name, "FINISHED", "0", False, {"digitlab.family": family}, {"settings.recipe": recipe}, {}
    )


def test_a_name_has_the_changed_settings_but_not_the_hardware():
    options = Cnn.parse({"folds": 2, "threads": 1, "workers": 1, "device": "cpu", "seed": 3, "extra": "more/rows.csv"})
    assert build_run_name("cnn sprint", options) == "cnn sprint, extra=rows.csv, seed=3"


def test_long_names_differ_within_the_width_of_the_runs_table():
    shared = {"augment_strength": 0.3, "batch_size": 64, "epochs": 2, "learning_rate": 0.004, "momentum": 0.5}
    names = {build_run_name("cnn default", Cnn.parse(shared | {"seed": seed})) for seed in (1, 2)}
    assert len(names) == 2
    for name in names:
        assert name.startswith("cnn default, augment_strength=0.3, batch_size=64, epochs=2, 3 more ")
        assert len(name) <= MAX_RUN_NAME_LENGTH


def test_a_reproduced_run_is_abbreviated():
    assert format_recipe_name("0123456789abcdef" * 2, {}) == "as 01234567"


def test_an_ensembles_name_has_its_recipes_and_only_the_overrides_of_all_its_members():
    options = Ensemble.parse({"members": 2, "recipe": "sprint", "epochs": 2, "workers": 1})
    members = [build_member(f"member {number}, sprint", recipe="sprint") for number in (1, 2)]
    trained_ids = [member.id for member in members]
    assert build_ensemble_name(options, members, trained_ids) == "ensemble of 2, cnn sprint, epochs=2"
    members += [build_member("trial 3"), build_member("svm default", "svm")]
    assert build_ensemble_name(options, members, trained_ids) == "ensemble of 4, cnn sprint + trial 3 + svm"
    members.append(build_member("knn default", "knn"))
    assert build_ensemble_name(options, members, trained_ids) == "ensemble of 5, cnn sprint + trial 3 + others"
