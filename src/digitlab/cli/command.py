"""The base class of every command: the `--json` option, and boolean options whose value can be omitted."""

from typing import Any

import click

from digitlab.cli.json_output import JsonOutput

_JSON_FLAG = "--json"


class BooleanOption(click.Option):
    """`--flag` alone means `--flag true`. The value is accepted because `mlflow run` always passes one."""

    def __init__(self, declarations: list[str], **attributes: Any) -> None:
        attributes |= {"is_flag": False, "flag_value": "true", "metavar": "true|false"}
        super().__init__(declarations, **attributes)


class Command(click.Command):
    def __init__(self, name: str | None, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        help_text = "JSON output: prints the result as one object on stdout, and everything else on stderr."
        self.params.append(BooleanOption([_JSON_FLAG], type=click.BOOL, default=False, help=help_text))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would take the positional argument after a bare boolean flag as the flag's value."""
        if any(isinstance(param, click.Argument) for param in self.params):
            boolean_flags = {param.opts[0] for param in self.params if isinstance(param, BooleanOption)}
            args = list(args)
            for index in range(args.index("--") if "--" in args else len(args) - 1):
                flag = args[index].replace("_", "-")
                if flag in boolean_flags and not _is_flag_value(flag, args[index + 1]):
                    args[index] = f"{flag}=true"
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.pop("json"):
            ctx.ensure_object(JsonOutput).redirect_stdout()
        return super().invoke(ctx)


def _is_flag_value(flag: str, token: str) -> bool:
    if flag == _JSON_FLAG:  # in `predict --json 0 1`, 0 is a class directory
        return token.lower() in ("true", "false")
    try:
        click.BOOL.convert(token, None, None)
    except click.BadParameter:
        return False
    return True
