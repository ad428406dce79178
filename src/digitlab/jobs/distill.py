"""The `distill` job: trains one small network to reproduce a logged model's probabilities."""

from digitlab.config.options import Distill
from digitlab.console import print_line
from digitlab.ensembling.distillation import prepare_teacher
from digitlab.execution.champion_lookup import choose_model
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.single_model import train_task_within_limit
from digitlab.experiments.task import Task
from digitlab.tracking import tags
from digitlab.tracking.records import find_run
from digitlab.tracking.registry import find_source_run_id

_RETRAINING_FRACTION = 0.4  # of a time limit
_COMPARED_METRICS = {"val_accuracy": ".4f", "size_MB": ".2f", "latency_ms": ".2f"}


def run(options: Distill, session: Session) -> Result:
    session.dataset.validate_folds(1)
    model = choose_model(session)
    deadline = session.start_time + _RETRAINING_FRACTION * 60 * options.minutes if options.minutes else None
    session, teacher = prepare_teacher(session.with_model_metric(model), model, options.seed, deadline)
    task = Task.from_recipe(session, None, options.recipe, options.resolve_recipe(), options.seed, teacher=teacher)
    result = train_task_within_limit(options, session, task, is_scalable=False, messages=[teacher.describe()])
    teacher_run = find_run(session.store, find_source_run_id(session.store, model.uri))
    if teacher_run and teacher_run.tags.get(tags.IDENTITY) == session.dataset.identity:
        changes = [
            f"{name} {teacher_run.metrics[name]:{spec}} to {result.metrics[name]:{spec}}"
            for name, spec in _COMPARED_METRICS.items()
            if name in teacher_run.metrics
        ]
        print_line(f"  From teacher to student: {', '.join(changes)}")
    return result
