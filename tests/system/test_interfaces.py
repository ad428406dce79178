import importlib.util
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import yaml
from harness import BIN, ROOT, TINY_NETWORK, format_flags, get_settings, list_runs, run_command
from mlflow import MlflowClient
from packaging.requirements import Requirement
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cli import main
from digitlab.config.efforts import EFFORTS
from digitlab.config.options import JOBS, Cnn
from digitlab.config.recipes import format_recipe_yaml
from digitlab.config.unused_settings import describe_unused_options, validate_settings_used
from digitlab.execution.result import Result
from digitlab.tracking.connection import connect


def run_mlflow_project(entry_point, values, *extra_arguments):
    parameters = [argument for name, value in values.items() for argument in ("-P", f"{name}={value}")]
    command = [BIN / "mlflow", "run", ROOT, "-e", entry_point, "--env-manager", "local", *parameters, *extra_arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_mlflow_run_cli_and_python_log_the_same_settings_and_model(workspace):
    write_competition(workspace / "my digits")
    values = {"data": "my digits", "device": "cpu", **TINY_NETWORK}
    mlflow_process = run_mlflow_project("cnn", values | {"augment": "true", "learning_rate": "4e-3"})
    assert mlflow_process.returncode == 0, mlflow_process.stderr
    cli_process = run_command("cnn", "--augment", "true", "--learning-rate", "0.004", *format_flags(values))
    assert (cli_process.stdout.splitlines()[0], cli_process.stderr) == (f"Data: {workspace / 'my digits'}", "")
    digitlab.cnn(augment=True, learning_rate=4e-3, **values)

    first, second, third = list_runs()
    assert get_settings(first) == get_settings(second) == get_settings(third)
    assert {run.info.run_name for run in list_runs()} == {first.info.run_name}
    assert first.info.run_name.startswith("cnn default, augment=true, augment_strength=0.3, batch_size=64")
    predictions = [
        Result.from_run(connect(), run.info.run_id).model.predict(load_small_digits()[0]) for run in list_runs()
    ]
    for other_predictions in predictions[1:]:
        pd.testing.assert_frame_equal(predictions[0], other_predictions, check_exact=True)


@pytest.mark.slow
def test_mlflow_run_keeps_its_run_name_and_experiment(workspace):
    mlflow_process = run_mlflow_project(
        "baseline",
        {"model": "knn", "data": write_competition(workspace / "d")},
        "--run-name",
        "my-own-1",
        "--experiment-name",
        "mine",
    )
    assert mlflow_process.returncode == 0, mlflow_process.stderr
    (run,) = list_runs(experiment=MlflowClient().get_experiment_by_name("mine").experiment_id)
    assert (run.info.run_name, run.info.status, "val_accuracy" in run.data.metrics) == ("my-own-1", "FINISHED", True)


@pytest.mark.slow
def test_a_script_with_no_main_guard_can_use_workers(workspace):
    write_competition(workspace / "data")
    Path("script.py").write_text(f"import digitlab\nprint('top')\ndigitlab.cnn(folds=2, workers=2, **{TINY_NETWORK})\n")
    output = subprocess.check_output([sys.executable, "script.py"], text=True, timeout=300)
    assert output.splitlines()[:2] == ["top", f"Data: {workspace / 'data'}"]
    assert (output.count("top\n"), len(list_runs("fold", "FINISHED"))) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cnn --epoch 3", "--epochs"),
        ("cnn --epochs -1", "epochs: -1.0 is not in the range"),
        ("cnn --epochs nan", "not a finite number"),
        ("cnn --batch-size 2.5", "batch_size: '2.5' is not a valid integer"),
        ("cnn --augment perhaps", "augment: 'perhaps' is not a valid boolean"),
        ("cnn --recipe best", "one of default, sprint"),
        ("cnn --layers x9", "layers: 'x9'"),
        ("cnn --data nowhere", "nowhere: no such file"),
        ("cnn --groups nowhere", "no such groups file"),
        ("ablate --vary agument=true,false", "did you mean 'augment'"),
        ("ablate", "vary: '' is invalid; name each setting once"),
        ("ensemble --study none", "there is no study"),
        ("ensemble --runs 0123456789abcdef0123456789abcdef", "there is no run"),
        ("search --cluster 127.0.0.1:1", "needs a tracking server"),
        ("compare", "no finished run"),
        ("promote", "no model of this data is registered"),
        ("submit", "no champion yet"),
        ("evaluate --model models:/nothing/1", "does not load"),
        ("predict", "inputs: is empty; expected at least one"),
        ("cnn --dropout 0.5", "dropout: would have no effect, because no layer"),
        ("cnn --recipe sprint --rotate 30", "rotate: would have no effect, because augment is false"),
        ("cnn --optimizer adam --muon-rate 0.3", "muon_rate: would have no effect, because the optimizer is adam"),
        ("mlp --decay-factor 0.1", "decay_factor: would have no effect, because the schedule is linear"),
        ("baseline --model knn --trees 5", "trees: would have no effect"),
        ("ablate --vary dropout=0.1,0.5", "dropout: would have no effect"),
        ("search --space architecture --layers c8", "layers: would have no effect"),
        ("ensemble --method all --top-k 2", "top_k: would have no effect"),
        ("ensemble --recipe sprint,two-block --bend 0.1", "bend: would have no effect"),
        ("cnn --label-column nosuch", "label_column: no table has its labels in 'nosuch'"),
        ("cnn --name a/b", "name: 'a/b' is invalid; expected 1 to 100 letters"),
        ("adapt", "no champion yet"),
        ("submit --name none", "no registered model 'digitlab-none'"),
        ("rollback digitlab-none", "no registered model"),
    ],
)
def test_invalid_input_prints_one_error_line_and_leaves_no_active_run(arguments, message, workspace, capsys):
    with pytest.raises(SystemExit) as raised:
        main(arguments.split())
    error = capsys.readouterr().err
    assert raised.value.code in (1, 2)
    assert (error.count("\n"), error.startswith("Error: "), message in error) == (1, True, True), error
    assert not list_runs(status="RUNNING")


def test_help_and_invalid_options_import_no_heavy_library():
    code = "import sys; sys.modules.update(numpy=None, mlflow=None, torch=None); import digitlab.__main__"
    help_process, invalid_process = (
        subprocess.run([sys.executable, "-c", code, "cnn", *arguments], capture_output=True, text=True)
        for arguments in (["--help"], ["--epochs", "x"])
    )
    assert all(name in re.sub(r"\s", "", help_process.stdout) for name in Cnn.recipes)
    assert invalid_process.stderr.startswith("Error: epochs")


def read_help_sections(job_name, capsys):
    """Returns the lines of `--help` under each heading."""
    main([job_name, "--help"])
    sections = re.findall(r"^(\w+):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return {heading: body.splitlines() for heading, body in sections}


def list_flags(lines):
    return [line.split()[0] for line in lines if line.startswith("  --")]


@pytest.mark.parametrize("job_name", ["cnn", "mlp", "ablate", "search", "ensemble"])
def test_help_groups_training_options_by_topic(job_name, capsys):
    sections = read_help_sections(job_name, capsys)
    expected_flags = {
        "Job": "--recipe",
        "Data": "--data",
        "Model": "--layers",
        "Optimization": "--learning-rate",
        "Augmentation": "--rotate",
        "Hardware": "--device",
        "Tracking": "--name",
    }
    assert list(sections) == ["Recipes", *expected_flags]
    assert all(flag in list_flags(sections[heading]) for heading, flag in expected_flags.items())


@pytest.mark.parametrize("job_name", JOBS)
def test_help_lists_every_option_once_and_every_recipe_on_one_line(job_name, capsys):
    job, sections = JOBS[job_name], read_help_sections(job_name, capsys)
    recipe_lines = [line.split(maxsplit=1) for line in sections.pop("Recipes", [])]
    assert [name for name, _description in recipe_lines] == list(job.recipes)
    expected_flags = ["--" + name.replace("_", "-") for name in job.get_declared_fields() | job.get_recipe_settings()]
    assert sorted(flag for lines in sections.values() for flag in list_flags(lines)) == sorted(
        [*expected_flags, "--json"]
    )


def test_every_help_text_starts_with_a_term(capsys):
    help_texts = {
        setting.metadata["help"]
        for job in JOBS.values()
        for setting in (job.get_declared_fields() | job.get_recipe_settings()).values()
    }
    assert [text for text in help_texts if not re.match(r"[A-Z][\w -]{2,30}: ", text)] == []
    assert re.search(
        r"--focus FLOAT +Hard-example sampling: ", "".join(read_help_sections("cnn", capsys)["Optimization"])
    )


def test_python_api_rejects_unknown_settings_and_lists_valid_ones_in_its_signature():
    with pytest.raises(digitlab.DigitlabError, match="did you mean 'epochs'"):
        digitlab.cnn(epoch=1)
    assert {"augment", "folds", "data"} <= set(inspect.signature(digitlab.cnn).parameters)
    assert set(JOBS) <= set(digitlab.__all__)


def test_yaml_recipe_overrides_its_base_and_options_override_both(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("base: three-block\nlearning_rate: 3e-4\nepochs: 7\n")
    recipe = Cnn.parse({"recipe": path, "epochs": 2}).resolve_recipe()
    assert (recipe.learning_rate, recipe.epochs, recipe.patience) == (3e-4, 2, 8)
    path.write_text("epoks: 7")
    with pytest.raises(digitlab.DigitlabError, match=r"mine\.yaml has no setting 'epoks'"):
        Cnn.parse({"recipe": path})


def test_unused_setting_is_rejected_in_a_recipe_file_but_not_in_a_logged_recipe(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("base: sprint\nrotate: 30\n")
    with pytest.raises(digitlab.DigitlabError, match="rotate: would have no effect"):
        digitlab.cnn(recipe=path)
    assert validate_settings_used(Cnn.parse({"recipe": path, "augment": True})) is None
    path.write_text(format_recipe_yaml(Cnn.recipes["two-block"]))
    assert validate_settings_used(Cnn.parse({"recipe": path})) is None


def test_ignored_option_prints_a_warning(workspace, capsys):
    digitlab.baseline(write_competition(workspace / "data"), model="knn", workers=4, precision="bf16")
    assert re.findall(r"--(\w+) has no effect", capsys.readouterr().out) == ["precision", "workers"]


@pytest.mark.parametrize(
    ("job_name", "values", "expected_names"),
    [
        ("cnn", {"workers": 2, "device": "cpu"}, ["workers"]),
        ("cnn", {"workers": 2, "folds": 2}, []),
        ("baseline", {"workers": 2, "device": "cpu"}, ["device"]),
        ("ensemble", {"runs": "a", "seed": 1, "threads": 1}, ["seed", "threads"]),
        ("ensemble", {"runs": "a", "seed": 1, "refit": True}, []),
        ("promote", {"groups": "writer", "model": "a"}, ["groups"]),
        ("promote", {"groups": "writer"}, []),
    ],
)
def test_ignored_options_depend_on_the_job_and_its_other_options(job_name, values, expected_names):
    warnings = describe_unused_options(JOBS[job_name].parse(values))
    assert [warning.split()[0].removeprefix("--") for warning in warnings] == expected_names


@pytest.mark.parametrize("effort", EFFORTS)
def test_every_effort_has_valid_step_options(effort):
    assert [validate_settings_used(JOBS[job].parse(values)) for job, values in EFFORTS[effort].items()]


def test_mlproject_has_an_entry_point_for_each_job_and_no_defaults_of_its_own():
    entry_points = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]
    assert entry_points == {
        "main" if job == "pipeline" else job: {"command": f"python src/launch.py {job}"} for job in JOBS
    }


def test_conda_yaml_pins_exactly_the_dependencies_at_their_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    job_extras = [name for name in project["optional-dependencies"] if name not in ("demo", "dev")]
    extras = [line for name in job_extras for line in project["optional-dependencies"][name]]
    required = [Requirement(line) for line in [*project["dependencies"], *extras]]
    tested_versions = dict(
        line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line
    )
    conda = yaml.safe_load((ROOT / "conda.yaml").read_text())
    pins = [Requirement(line) for line in conda["dependencies"][-1]["pip"]]
    assert [(pin.name, pin.extras, str(pin.specifier)) for pin in pins] == [
        (requirement.name, requirement.extras, f"=={tested_versions[requirement.name]}") for requirement in required
    ]
    assert conda["channels"] == ["conda-forge"]


def test_conda_and_dockerfile_use_the_tested_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"python={version}" in yaml.safe_load((ROOT / "conda.yaml").read_text())["dependencies"]
    assert f"FROM python:{version}-" in (ROOT / "deploy" / "Dockerfile").read_text()


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="this torch has no Triton")
def test_command_that_imported_triton_prints_nothing_to_stderr_at_exit():
    code = "import triton; from digitlab.cli import main; main(['--help'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""
