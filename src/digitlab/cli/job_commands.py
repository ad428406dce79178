"""The command of a job. Its options are derived from the job's setting declarations."""

from dataclasses import Field
from typing import Any

import click

from digitlab.api import run_job
from digitlab.cli.command import BooleanOption, Command
from digitlab.cli.json_output import print_json
from digitlab.config.base_options import JobOptions
from digitlab.config.fields import Group, ParamType
from digitlab.config.recipes import get_recipe_descriptions
from digitlab.errors import PromotionDeclinedError


class JobCommand(Command):
    """A job's command, whose `--help` lists its recipes and groups its options under headings."""

    def __init__(self, name: str, job: type[JobOptions]) -> None:
        options, recipe_settings = job.get_declared_fields(), job.get_recipe_settings()
        params: list[click.Parameter] = [click.Argument(["files"], nargs=-1)] if "inputs" in options else []
        params += [_create_option(setting, show_default=True) for setting in options.values()]
        params += [_create_option(setting, show_default=False) for setting in recipe_settings.values()]
        help_text = str(job.__doc__)
        if job.recipes:
            help_text += "\n\n--recipe selects one of the recipes below. Options override its settings."
        super().__init__(name, callback=self._run_job, params=params, help=help_text, short_help=job.__doc__)
        self._groups = {key: setting.metadata["group"] for key, setting in (options | recipe_settings).items()}
        self._recipe_descriptions = get_recipe_descriptions(name) if job.recipes else {}

    def _run_job(self, files: tuple[str, ...] = (), **values: Any) -> None:
        if files:
            values["inputs"] += files
        try:
            result = run_job(str(self.name), {key: value for key, value in values.items() if value != ()})
        except PromotionDeclinedError as error:
            print_json(error.result.to_dict())
            raise
        print_json(result.to_dict())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Recipes": list(self._recipe_descriptions.items())}
        sections |= {group.value: [] for group in Group}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections[self._groups.get(str(param.name), Group.JOB)].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _create_option(setting: Field[Any], show_default: bool) -> click.Option:
    """Values stay strings here. `Settings` parses them, as it does for Python and YAML."""
    param_type, help_text = setting.metadata["type"], setting.metadata["help"]
    if show_default and setting.default not in (None, ()):
        help_text += f"  [default: {str(setting.default).lower()}]"
    option_class = BooleanOption if param_type is click.BOOL else click.Option
    return option_class(
        ["--" + setting.name.replace("_", "-")],
        help=help_text,
        metavar=_format_metavar(param_type),
        multiple=bool(setting.metadata["separator"]),
    )


def _format_metavar(param_type: ParamType) -> str:
    if isinstance(param_type, click.Choice):
        return "|".join(param_type.choices)
    return param_type.name.split()[0].upper()
