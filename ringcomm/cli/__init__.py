"""The `ringcomm` command. Each subcommand is a module here, loaded only when it is asked for."""

import importlib

import click

from ringcomm.errors import DistributedError, printable

_COMMANDS = ("run", "serve", "bench", "status", "preprocess")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except DistributedError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ringcomm")
def main() -> None:
    """Collective communication for asyncio, in pure Python."""
