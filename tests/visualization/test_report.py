"""Tests of the HTML report."""

import base64
import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import cv2
import numpy as np
import pytest

from caffe_lite.evaluation.evaluator import evaluate_detections
from caffe_lite.imaging.codecs import write_image
from caffe_lite.visualization.report import write_report

from support.evaluations import LEFT_BOX, LOWER_BOX, RIGHT_BOX, make_dataset, make_detection

LOSS_ROW = {"iteration": 20, "seconds": 3.1, "lr": 0.001, "loss": 1.2, "losses": {"loss_cls": 0.4}}
MEAN_AP = "p[@class='mean']"


class ParsedPage(HTMLParser):
    """An HTML file as an element tree. Parsing asserts that all tags are balanced."""

    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.source = path.read_text("utf-8")
        self.feed(self.source)
        self.root = self._builder.close()

    def handle_starttag(self, name, attributes):
        self._builder.start(name, dict(attributes))
        if name in ("meta", "link"):
            self._builder.end(name)

    def handle_endtag(self, name):
        assert self._builder.end(name).tag == name

    def handle_data(self, text):
        self._builder.data(text)

    def get_texts(self, xpath):
        return ["".join(element.itertext()) for element in self.root.iterfind(f".//{xpath}")]


@pytest.fixture
def render_report(tmp_path):
    def render_page(metrics=(), evaluation=None, title="Pets", metadata=None):
        write_report(tmp_path / "report.html", title, metadata or {}, metrics, evaluation)
        return ParsedPage(tmp_path / "report.html")

    return render_page


@pytest.fixture
def evaluation(tmp_path):
    """An evaluation with every cause of error. Each image is black except inside RIGHT_BOX."""
    objects_by_file = {
        "confused.png": [("dog", LEFT_BOX), ("cat", LOWER_BOX, True)],
        "low_score.png": [("cat", LEFT_BOX)],
        "duplicate.png": [("cat", RIGHT_BOX), ("fox", LEFT_BOX)],
        "shifted.png": [("cat", LEFT_BOX)],
        "empty.png": [],
    }
    detections = [
        [make_detection("cat", 0.9, LEFT_BOX)],
        [make_detection("cat", 0.2, LEFT_BOX)],
        [make_detection("cat", 0.99, RIGHT_BOX), make_detection("cat", 0.6, RIGHT_BOX)],
        [make_detection("cat", 0.7, (10, 0, 29, 19))],
        [make_detection("dog", 0.8, LEFT_BOX), make_detection("dog", 0.1, RIGHT_BOX)],
    ]
    image = np.zeros((60, 80, 3), np.uint8)
    image[:20, 40:60] = 255
    for file_name in objects_by_file:
        write_image(tmp_path / file_name, image)
    dataset = make_dataset(objects_by_file, tmp_path)
    return evaluate_detections(dataset, detections, ["cat", "dog", "bird"])


def test_report_shows_metadata_and_scores_of_evaluation(render_report, evaluation):
    page = render_report([LOSS_ROW], evaluation, metadata={"Backbone": "ResNet-18"})
    assert page.get_texts(MEAN_AP) == ["0.156"]  # the cat's (1 + 2/5) / 3, over three classes
    assert page.get_texts("dl/div/*") == ["Backbone", "ResNet-18"]
    assert page.get_texts("td[2]") == ["0.000", "0.000", "0.467", "n/a"]
    assert page.get_texts("tbody/tr[3]/td") == ["cat", "0.467", "3", "67%", ""]


def test_report_shows_mean_ap_at_iou_50_beside_coco_metric(render_report):
    dataset = make_dataset({"a.jpg": [("dog", LOWER_BOX)]})
    dataset.metric = "coco"
    detections = [[make_detection("dog", 0.5, (0, 35, 19, 48))]]  # its IoU is 0.7
    page = render_report(evaluation=evaluate_detections(dataset, detections, ["dog"]))
    assert page.get_texts(MEAN_AP) == ["0.500"]
    assert "1.000 at IoU 0.50" in page.get_texts("header//p")


def test_report_needs_no_network_and_no_scripts(render_report, evaluation):
    page = render_report([LOSS_ROW], evaluation)
    links = [element.get(key) for element in page.root.iter() for key in ("href", "src")]
    assert {re.match("data:|#|.*", link)[0] for link in links if link} == {"data:", "#"}
    assert not re.search(r"<script|url\(|@import", page.source)


def test_report_gives_file_and_cause_of_each_error(render_report, evaluation):
    page = render_report(evaluation=evaluation)
    headings = page.get_texts("section/h3")
    assert headings == ["Missed objects 3", "Wrong class 1", "False detections 3"]
    assert list(zip(page.get_texts("figcaption/p[2]"), page.get_texts("figcaption/p[1]"))) == [
        ("duplicate.png", "fox: the detector has no such class"),
        ("shifted.png", "cat: the nearest detection has IoU 0.33"),
        ("low_score.png", "cat: detected, but with a score of only 0.20"),
        ("confused.png", "dog detected as cat 0.90"),
        ("empty.png", "dog 0.80: no such object is labeled here"),
        ("shifted.png", "cat 0.70: poorly localized, IoU 0.33"),
        ("duplicate.png", "cat 0.60: a duplicate"),
    ]


@pytest.mark.parametrize("caption", ["Ground truth", "cat 0.60: a duplicate"], ids=["full", "crop"])
def test_report_aligns_boxes_with_embedded_image(render_report, evaluation, caption):
    root = render_report(evaluation=evaluation).root
    svg = root.find(f".//svg[@aria-label='{caption}']/rect[@class='ground-truth']/..")
    image = svg.find("image")
    jpeg = np.frombuffer(base64.b64decode(image.get("href").split(",")[1]), np.uint8)
    frame_size = int(image.get("width")), int(image.get("height"))
    pixels = cv2.resize(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE), frame_size)
    rect = svg.find("rect[@class='ground-truth']")
    drawn_box = [float(rect.get(key)) for key in ("x", "y", "width", "height")]
    assert drawn_box == pytest.approx(cv2.boundingRect(np.uint8(pixels > 128)), abs=2)


def test_report_charts_losses_and_marks_latest_best_validation(render_report):
    mean_aps = {100: None, 200: 0.5, 300: 0.75, 400: 0.75, 500: 0.25}
    rows = [{"iteration": iteration, "mAP": ap, "AP": {}} for iteration, ap in mean_aps.items()]
    page = render_report([LOSS_ROW, *rows])
    assert page.get_texts("h3") == ["Validation mAP", "Loss", "Loss terms", "Learning rate"]
    assert page.get_texts("li") == ["Best: 0.750 at iteration 400", "loss_cls"]
    assert page.get_texts(MEAN_AP) == ["0.750"]
    points = page.root.find(".//polyline").get("points").split()
    marker = page.root.find(".//circle[@class='mark']")
    assert points[2] == f"{marker.get('cx')},{marker.get('cy')}"
    y_at_50, y_at_75, _, y_at_25 = (float(point.split(",")[1]) for point in points)
    assert y_at_50 > y_at_75  # SVG's y axis points down
    assert y_at_25 - y_at_50 == pytest.approx(y_at_50 - y_at_75)


@pytest.mark.parametrize(
    "metrics",
    [
        [],
        [LOSS_ROW],
        [LOSS_ROW | {"iteration": 0, "loss": 0, "lr": 0, "losses": {}}],
        [LOSS_ROW, LOSS_ROW | {"loss": float("nan")}, LOSS_ROW | {"loss": 1e30}],
        [{"iteration": 5, "mAP": None, "AP": {}}],
    ],
    ids=["no rows", "one row", "zeros", "non-finite", "no score"],
)
def test_report_handles_degenerate_metrics(render_report, metrics):
    page = render_report(metrics)
    assert page.get_texts(MEAN_AP) == ["n/a"]
    assert not re.search(r'[", ](nan|inf)\b', page.source)


@pytest.mark.parametrize(
    ("objects_by_file", "expected_mean"),
    [({"a.jpg": [("cat", LEFT_BOX)]}, "0.000"), ({"a.jpg": []}, "n/a"), ({}, "n/a")],
    ids=["no detections", "no objects", "no images"],
)
def test_report_handles_empty_evaluation(render_report, tmp_path, objects_by_file, expected_mean):
    write_image(tmp_path / "a.jpg", np.zeros((60, 80, 3), np.uint8))
    dataset = make_dataset(objects_by_file, tmp_path)
    evaluation = evaluate_detections(dataset, [[]] * len(objects_by_file), ["cat"])
    page = render_report([LOSS_ROW], evaluation)
    assert page.get_texts(MEAN_AP) == [expected_mean]
    assert not re.search(r'[", ](nan|inf)\b', page.source)


def test_report_shows_only_detections_without_annotations(render_report, evaluation):
    for example in evaluation.dataset.examples:
        example.objects = None
    unannotated = evaluate_detections(evaluation.dataset, evaluation.detections, ["cat", "dog"])
    page = render_report(evaluation=unannotated)
    assert page.get_texts("h2") == ["Samples"]
    assert page.get_texts("figure//h4") == [f"Detections: {count}" for count in (1, 0, 2, 1)]


def test_report_omits_only_pixels_of_unreadable_image(render_report, evaluation, tmp_path):
    (tmp_path / "confused.png").write_text("not an image")
    page = render_report(evaluation=evaluation)
    assert len(page.get_texts("p[@class='absent']")) == 3
    assert len(page.get_texts("image")) == 9
    assert "dog detected as cat 0.90" in page.get_texts("p")


def test_report_escapes_markup_and_surrogates_in_user_text(render_report, tmp_path):
    name = '</title><i x="&lt;">烟火\udce9'
    expected_text = '</title><i x="&lt;">烟火\\udce9'
    write_image(tmp_path / "a&b.png", np.zeros((60, 80, 3), np.uint8))
    objects = [(name, LEFT_BOX)]
    dataset = make_dataset({"a&b.png": objects, "<i>\udce9.jpg": objects}, tmp_path)
    evaluation = evaluate_detections(dataset, [[make_detection(name, 0.9, RIGHT_BOX)], []], [name])
    page = render_report([LOSS_ROW | {"losses": {name: 1}}], evaluation, name, {name: name})
    assert not page.get_texts("i")
    for tag in "h1", "dt", "dd", "td", "li", "text":
        assert expected_text in page.get_texts(tag)
    assert set(page.get_texts("p[@class='file']")) == {"a&b.png", "<i>\\udce9.jpg"}


def test_report_stays_under_3_mb_with_noisy_images_and_2500_classes(render_report, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (700, 800, 3), np.uint8)
    write_image(tmp_path / "noise.bmp", noise)
    names = [f"one of many classes, {index}" for index in range(2500)]
    box = 200, 200, 450, 400
    dataset = make_dataset({name: [(name, box), (name, LEFT_BOX)] for name in names})
    for example in dataset.examples:
        example.image_path = tmp_path / "noise.bmp"
    detections = [
        [make_detection(name, 0.9, (200, 200, 700, 600)), make_detection(names[0], 0.8, box)]
        for name in names
    ]
    metrics = [LOSS_ROW | {"iteration": iteration} for iteration in range(30_000)]
    page = render_report(metrics, evaluate_detections(dataset, detections, names))
    assert len(page.get_texts("image")) == 28
    assert len(page.source) < 3e6
    assert "and 497 more" in page.source
