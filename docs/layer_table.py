"""The generator of the table of layer types in layers.md. Run it after changing a registration."""

import re
from collections.abc import Sequence
from pathlib import Path

from caffe_lite.export import EXPORTABLE_TYPES
from caffe_lite.runtime.registry import LayerEntry, load_entries

PAGE_PATH = Path(__file__).with_name("layers.md")
HEADERS = ["Type", "Module", "Origin", "Bottoms", "Tops", "Parameters", "ONNX"]


def render_page() -> str:
    """Return layers.md with its first table regenerated from the registry."""
    entries = load_entries()
    names = sorted(entries, key=lambda name: ("." in name, name.casefold()))
    rows = [HEADERS, ["---"] * len(HEADERS), *(_make_row(name, entries[name]) for name in names)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(\|.*\n)+", table, PAGE_PATH.read_text("utf-8"), count=1)


def _make_row(name: str, entry: LayerEntry) -> list[str]:
    layer_class = entry.layer_class
    module = layer_class.__module__.removeprefix("caffe_lite.layers.").replace(".", "/")
    return [
        name,
        f"[{module}](../layers/{module}.py)",
        entry.origin,
        _format_counts(layer_class.bottom_counts),
        _format_counts(layer_class.top_counts),
        ", ".join(f"`{block}`" for block in entry.param_blocks),
        "yes" if name in EXPORTABLE_TYPES else "",
    ]


def _format_counts(counts: Sequence[int]) -> str:
    return f"{counts[0]}+" if isinstance(counts, range) else ", ".join(map(str, counts))


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
