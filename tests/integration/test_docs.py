"""The examples, links and source paths in the README and the docs.

Each page's examples run in order and as written, but on narrow nets and for two iterations.
"""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from string import Template

import pytest

import caffe_lite as caffe
from benchmarks.__main__ import find_command
from caffe_lite.cli.main import build_parser
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.runtime import registry

from support.nets import format_inputs, format_layer
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
PARSED_ONLY = {"published.md", "performance.md", "demo", "doctor"}
"""Pages that need VOC, COCO or BCCD, and commands that other tests run."""
SCALE_DOWN_RULES = {
    r"--weights hf:\S+": "--init msra",
    r"--iters \d+,\S+": "--iters 2,2,2,2",
    r"--(iters|minutes) \d+\b(?!,)": "--iters 2",
    r"_iter_\d+": "_iter_2",
    r"^caffe-lite (finetune|new) .*": r"\g<0> --backbone tiny",
    r"^caffe-lite (train|finetune) (?!.*--iters).*": r"\g<0> --iters 2",
    r"^caffe-lite time .*": r"\g<0> --iterations 1",
    r"\.train\(\d+\)": ".train(2)",
}
SMALL_SETTINGS = shlex.split(
    "--set TRAIN.SCALES 96 TEST.SCALES 96 TEST.RPN_POST_NMS_TOP_N 20 TRAIN.RPN_POST_NMS_TOP_N 20"
)


def list_examples(page, languages="sh|python"):
    """Return the (language, text) of each code block."""
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def scale_down(text):
    for pattern, replacement in SCALE_DOWN_RULES.items():
        text = re.sub(pattern, replacement, text)
    return text


def list_commands(script):
    """Return a script's `caffe-lite` commands, with variables expanded and launchers removed."""
    variables = {}
    commands = []
    for line in script.replace("\\\n", "").splitlines():
        arguments = shlex.split(Template(line).substitute(variables), comments=True)
        while arguments and re.match(r"\w+=", arguments[0]):
            variables.update([arguments.pop(0).split("=", 1)])
        command = re.sub(r"^mpiexec .*?(?=python|caffe-lite)", "", shlex.join(arguments))
        if match := re.match(r"python (scripts/\S+)", command):
            name = re.search(r'command="(.*)"', (REPOSITORY_ROOT / match[1]).read_text())[1]
            command = command.replace(match[0], f"caffe-lite {name}")
        if command.startswith("caffe-lite"):
            commands.append(command)
    return commands


def run_shell_example(script, page, run_command):
    for command in list_commands(script):
        arguments = shlex.split(command)[1:]
        name = build_parser(arguments).parse_args(arguments).command
        if "--gpu" in arguments or PARSED_ONLY & {page.name, name}:
            continue
        arguments = shlex.split(scale_down(command))[1:]
        if "run/solver.prototxt" in arguments and not Path("run/solver.prototxt").exists():
            run_command("new", "my_data", "--output", "run", "--backbone", "tiny")
        if name in ("train", "alt-opt") and "--set" not in arguments:
            arguments += SMALL_SETTINGS
        status, _, errors = run_command(*arguments)
        assert status == 0, f"{command}\n{errors}"


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory, trained_weights):
    """A directory with the files that the examples assume."""
    directory = tmp_path_factory.mktemp("examples")
    write_shapes_dataset(directory / "my_data", train_count=4, test_count=2)
    image_sets = directory / "my_data/ImageSets/Main"
    for name, source in (("train", "trainval"), ("val", "test")):
        shutil.copy(image_sets / f"{source}.txt", image_sets / f"{name}.txt")
    shutil.copytree(directory / "my_data", directory / "my_photos")
    photos = shutil.copytree(directory / "my_data/JPEGImages", directory / "photos")
    for name in ("a", "extra", "photo", "street"):
        shutil.copy(photos / "000000.jpg", directory / f"{name}.jpg")
    for name in ("imagenet", "model", "rpn", "trained", "w"):
        shutil.copy(trained_weights, directory / f"{name}.caffemodel")
    for name, source in (("train", "train"), ("test", "test"), ("deploy", "test")):
        shutil.copy(TINY_MODEL_DIRECTORY / f"{source}.prototxt", directory / f"{name}.prototxt")
    text = (TINY_MODEL_DIRECTORY / "test.prototxt").read_text()
    (directory / "rpn_test.pt").write_text(text[: text.index('layer {\n  name: "roi_pool5"')])
    (directory / "tools").mkdir()
    for name in ("my_script.py", "tools/demo.py"):
        (directory / name).write_text("import caffe\ncaffe.Net('test.prototxt', caffe.TEST)")
    for path in (REPOSITORY_ROOT / "models").rglob("*.p*t"):
        narrow_text = re.sub(r"num_output: (64|96|\d{3,})\b", "num_output: 8", path.read_text())
        narrow_path = directory / path.relative_to(REPOSITORY_ROOT)
        narrow_path.parent.mkdir(parents=True, exist_ok=True)
        narrow_path.write_text(narrow_text.replace("dim: 512 dim: 7", "dim: 8 dim: 7"))
    return directory


@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
def test_page_examples_run(page, example_inputs, run_command, tmp_path, monkeypatch):
    shutil.copytree(example_inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(registry, "_entries", registry.load_entries().copy())
    monkeypatch.setattr(registry, "load_entries", lambda: registry._entries)
    examples = list_examples(page)
    if page.name == "python-layers.md":  # Its first example is a module, which a prototxt uses.
        _, module_text = examples.pop(0)
        _, prototxt_text = list_examples(page, "protobuf")[0]
        Path("my_layers.py").write_text(module_text)
        Path("check.prototxt").write_text(prototxt_text)
        monkeypatch.delitem(sys.modules, "my_layers", raising=False)

    namespace = {}
    for language, text in examples:
        if language == "python":
            Path("example.py").write_text(scale_down(text))
            namespace = runpy.run_path("example.py", namespace)
        else:
            run_shell_example(text, page, run_command)
    sys.modules.pop("my_layers", None)

    if page.name == "CONTRIBUTING.md":
        text = format_inputs(x=(2, 3, 4, 5)) + format_layer("Square", "x", "y")
        Path("square.prototxt").write_text(text)
        assert caffe.check_gradients("square.prototxt")


def test_readme_sample_matches_inspect_output(run_command):
    readme = REPOSITORY_ROOT / "README.md"
    prototxt = re.search(r"`caffe-lite inspect (\S+)`", readme.read_text())[1]
    _, output, _ = run_command("inspect", REPOSITORY_ROOT / prototxt)
    lines_by_layer = {line.split()[0]: line for line in output.splitlines() if line[:1].strip()}
    ((_, sample),) = list_examples(readme, "text")
    for row in sample.splitlines():
        cells = re.split(r"  +", row)
        assert re.search(".*".join(map(re.escape, cells)), lines_by_layer[cells[0]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
            assert anchor in anchors


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=lambda page: page.name)
def test_page_cites_existing_source_paths_and_benchmarks(page):
    roots = [REPOSITORY_ROOT, REPOSITORY_ROOT / "caffe_lite"]
    packages = [path.parent.name for path in roots[1].glob("*/__init__.py")]
    prefixes = "|".join([*packages, "caffe_lite", "layers", "tests", "benchmarks", "scripts"])
    paths = re.findall(rf"[` ]((?:{prefixes})/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
    commands = re.findall(r"python -m benchmarks ([a-z][\w -]*)", page.read_text())
    assert [command for command in commands if not find_command(command.split())] == []
