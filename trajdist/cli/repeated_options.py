"""Rejects repeated single-value options, of which the parser would keep only the last value."""

from collections import Counter
from typing import Any, override

from typer import Typer
from typer.core import TyperCommand


class SingleValueCommand(TyperCommand):
    """A command that accepts an option twice only if the option is declared as a list."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and not option.multiple:
                name = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{name} was given {count} times, but it can be given only once.")
        return super().parse_args(ctx, args)


def reject_repeated_options(app: Typer) -> None:
    """Make every command that is registered in `app` a `SingleValueCommand`."""
    for command in app.registered_commands:
        command.cls = SingleValueCommand
