"""The decision whether training mirrors images."""

from pathlib import Path

import pytest

import caffe_lite as caffe
from caffe_lite.datasets.mirroring.decision import find_mirror_conflict

from support.scenes import alternate_glyphs, draw_glyph, write_scenes

ARROWS = alternate_glyphs(first="<", second=">")


def draw_each_class_on_one_side(colors):
    def draw_scene(image, index, rng):
        side = index % 2
        x = rng.integers(0, 40) + 90 * side
        y = rng.integers(0, 50)
        return [("ab"[side], draw_glyph(image, "#", x, y, colors[side]))]

    return draw_scene


def draw_neighbors(image, index, rng):
    x, y = rng.integers(0, (100, 50))
    return [("a", draw_glyph(image, "#", x, y)), ("b", draw_glyph(image, "#", x + 30, y))]


def draw_beside_marker(image, index, rng):
    x, y = rng.integers((30, 0), (100, 50))
    draw_glyph(image, "o", x + (27 if index % 2 else -22), y)
    return [("ab"[index % 2], draw_glyph(image, "#", x, y))]


def draw_with_unlabeled(glyph):
    def draw_scene(image, index, rng):
        x, other_x = rng.permutation([0, 80]) + rng.integers(0, 45, 2)
        draw_glyph(image, glyph, other_x, rng.integers(5, 40))
        return [("a", draw_glyph(image, "<", x, rng.integers(5, 40)))]

    return draw_scene


@pytest.mark.parametrize(
    ("draw_scene", "classes", "reason"),
    [
        (ARROWS, {"first", "second"}, "looks like"),
        (alternate_glyphs(w="b", x="#", y="d", z="T"), {"w", "y"}, "looks like"),
        (draw_each_class_on_one_side([(200, 200, 200)] * 2), {"a", "b"}, "which side"),
        (draw_neighbors, {"a", "b"}, "which side"),
        (draw_beside_marker, {"a", "b"}, "surroundings"),
        (alternate_glyphs(leftHand="#", rightHand="#"), {"leftHand", "rightHand"}, "names"),
        (draw_with_unlabeled(">"), {"a"}, "without a label"),
    ],
)
def test_find_mirror_conflict_names_classes_that_mirroring_changes(
    tmp_path, draw_scene, classes, reason
):
    conflict = find_mirror_conflict(write_scenes(tmp_path / "data", draw_scene))
    assert set(conflict.classes) == classes
    assert reason in conflict.reason


@pytest.mark.parametrize(
    "draw_scene",
    [
        alternate_glyphs(a="#", b="T", c="O"),
        alternate_glyphs(a="F", b="G"),
        alternate_glyphs(a="F"),
        alternate_glyphs(a="#", b="#"),
        alternate_glyphs(left="#", right="O"),
        draw_each_class_on_one_side([(200, 0, 0), (0, 0, 200)]),
        draw_with_unlabeled("<"),
    ],
)
def test_find_mirror_conflict_returns_none_when_mirroring_is_harmless(tmp_path, draw_scene):
    assert find_mirror_conflict(write_scenes(tmp_path / "data", draw_scene)) is None


def test_find_mirror_conflict_ignores_an_unreadable_image(tmp_path):
    dataset = write_scenes(tmp_path / "data", ARROWS)
    dataset.examples[0].image_path.write_text("not an image")
    assert find_mirror_conflict(dataset).classes == ("first", "second")


@pytest.mark.parametrize(
    ("draw_scene", "options", "expected", "message"),
    [
        (ARROWS, [], False, "not mirrored, because a mirrored 'first' looks like 'second'"),
        (ARROWS, ["--set", "TRAIN.USE_FLIPPED", "True"], True, "Wrote"),
        (alternate_glyphs(a="#", b="O"), [], True, "images are mirrored"),
    ],
)
def test_new_writes_the_mirroring_decision_unless_overridden(
    run_command, tmp_path, draw_scene, options, expected, message
):
    write_scenes(tmp_path / "data", draw_scene)
    output = run_command("new", "data", "--output", "model", "--backbone", "tiny", *options)[1]
    cfg = caffe.Config()
    cfg.update_from_file(Path("model/cfg.yml"))
    assert cfg.TRAIN.USE_FLIPPED is expected
    assert message in output
