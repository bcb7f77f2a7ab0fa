import runpy

from support.paths import REPOSITORY_ROOT


def test_documented_layer_table_matches_registry():
    script = runpy.run_path(str(REPOSITORY_ROOT / "docs/layer_table.py"))
    page = script["PAGE_PATH"].read_text("utf-8")
    assert page == script["render_page"](), "run docs/layer_table.py"
