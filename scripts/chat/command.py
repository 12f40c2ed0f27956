"""Lets an option take all the names that a shell makes of `*.md`."""

from typing import Any

from typer.core import TyperCommand

TAKE_SEVERAL = ("--file", "--image")


class SeveralNames(TyperCommand):
    """Reads `--file a b` as `--file a --file b`. If no other word names the model, the last such name does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts}
        owners: dict[int, str | None] = {}  # for each word that is no option or value, the option that could take it
        option, words = None, iter(enumerate(args))
        for place, word in words:
            if word.startswith("-") and word != "-":
                option = name if (name := word.partition("=")[0]) in TAKE_SEVERAL else None
                if word in with_value:
                    next(words, None)
            else:
                owners[place] = option
        if owners and all(owners.values()):
            owners.popitem()
        spread = [f"{owners[place]}={word}" if owners.get(place) else word for place, word in enumerate(args)]
        return super().parse_args(ctx, spread)
