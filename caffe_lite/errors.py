"""Errors caused by bad input, which the commands print without a traceback, and message helpers."""

import difflib
from collections.abc import Collection, Iterable


class CaffeError(RuntimeError):
    """Bad input, with a message that tells the user how to correct it."""


class LayerError(CaffeError):
    """An error inside a layer. The runtime adds the file, the layer and the line of `field`."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class NoGpuError(CaffeError):
    """The requested GPU does not exist, or CuPy is not installed."""


class PrecisionError(CaffeError):
    """The GPU works, but does not support the requested precision."""


class NonFiniteLossError(CaffeError):
    """A NaN or infinite loss or weight in training.

    `pass_index` counts the forward passes from the start of training.
    """

    def __init__(self, message: str, iteration: int = 0, pass_index: int = 0) -> None:
        super().__init__(message)
        self.iteration = iteration
        self.pass_index = pass_index


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest of `known`, or "" if none is close to `word`."""
    folded_word = word.casefold()
    # A word that extends a name, as Deconvolution and PReLU do, is usually not a typo of it.
    candidates = {
        name.casefold(): name
        for name in known
        if len(word) <= len(name) + 2 and not folded_word[1:].endswith(name.casefold())
    }
    matches = difflib.get_close_matches(folded_word, candidates, n=1, cutoff=0.75)
    return f" Did you mean '{candidates[matches[0]]}'?" if matches else ""


def format_choices_hint(word: str, choices: Collection[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest choice or lists all."""
    return format_suggestion(word, choices) or f" Use one of {', '.join(choices)}."


def format_list(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append the number of the others."""
    all_names = list(names)
    omitted_count = len(all_names) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(all_names[:max_count]) + suffix
