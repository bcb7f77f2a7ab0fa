"""Small generated datasets of glyphs, for the settings that are inferred from data."""

import cv2
import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example, Objects

from support.detectors import format_voc_object

_IMAGE_SIZE = (80, 160)


def draw_glyph(image, glyph, x, y, color=(230, 230, 230)):
    """Draw a character, or a filled square for '#', and return its box."""
    mask = np.zeros((48, 48), np.uint8)
    if glyph == "#":
        mask[:24, :24] = 255
    else:
        cv2.putText(mask, glyph, (6, 34), cv2.FONT_HERSHEY_SIMPLEX, 1.2, 255, 3)
    left, top, width, height = cv2.boundingRect(mask)
    glyph_mask = mask[top : top + height, left : left + width] > 127
    image[y : y + height, x : x + width][glyph_mask] = color
    return x, y, x + width - 1, y + height - 1


def write_scenes(directory, draw_scene, image_count=16, size=_IMAGE_SIZE):
    """Write and return a dataset. `draw_scene(image, index, rng)` returns (name, box) pairs."""
    directory.mkdir(parents=True)
    examples = []
    for index in range(image_count):
        rng = np.random.default_rng(index)
        image = rng.integers(0, 40, (*size, 3), np.uint8)
        names, boxes = zip(*draw_scene(image, index, rng))
        path = directory / f"{index}.png"
        cv2.imwrite(str(path), image)
        labels = "".join(format_voc_object(name, np.add(box, 1)) for name, box in zip(names, boxes))
        path.with_suffix(".xml").write_text(f"<annotation>{labels}</annotation>")
        objects = Objects(list(names), np.array(boxes, float), np.zeros(len(names), bool))
        examples.append(Example(str(index), path, objects, size))
    classes = sorted({name for example in examples for name in example.objects.names})
    return Dataset(directory.name, "all", examples, classes)


def alternate_glyphs(**glyphs):
    """Return a `draw_scene` that puts one glyph at a random position, of each class in turn."""

    def draw_scene(image, index, rng):
        name = list(glyphs)[index % len(glyphs)]
        return [(name, draw_glyph(image, glyphs[name], *rng.integers(0, (120, 40))))]

    return draw_scene


def draw_grid(image, index, rng):
    """Fill the image with squares, 32 pixels apart."""
    corners = [(x, y) for y in range(4, len(image), 32) for x in range(4, image.shape[1], 32)]
    return [("cell", draw_glyph(image, "#", x, y)) for x, y in corners]
