"""The generator of the prototxts in this directory. Run `python models/generate.py` after a change.

VGG16, VGG_CNN_M_1024 and ZF have py-faster-rcnn's layer names and shapes, so its weights load.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from caffe_lite.authoring.backbones import RESNET50, add_conv_relu, add_fc_head
from caffe_lite.authoring.faster_rcnn import ModelTemplate, RpnNames
from caffe_lite.authoring.presets import TINY_TEMPLATE, VGG16_TEMPLATE
from caffe_lite.authoring.recipes import RECIPES, TrainingStage
from caffe_lite.authoring.writer import NetWriter, format_block, format_flat_message

HEADER = "# Written by models/generate.py. Copy the folder to adapt it.\n"
STEP_SIZES = {"faster_rcnn": 50000, "rpn": 60000, "fast_rcnn": 30000}


def add_vgg_m_backbone(writer: NetWriter) -> None:
    """Add VGG_CNN_M_1024 up to conv5, with conv1 frozen."""
    lrn_param = format_block("lrn_param", "local_size: 5 alpha: 0.0005 k: 2")
    for stage, channel_count, kernel_size, pad in ((1, 96, 7, 0), (2, 256, 5, 1)):
        with writer.freeze_weights(stage == 1):
            add_conv_relu(writer, stage, channel_count, kernel_size=kernel_size, pad=pad, stride=2)
        writer.add_layer(f"norm{stage}", "LRN", lrn_param)
        writer.add_max_pooling(f"pool{stage}", kernel_size=3)
    for stage in (3, 4, 5):
        add_conv_relu(writer, stage, 512)


def add_zf_backbone(writer: NetWriter) -> None:
    """Add Zeiler and Fergus's net up to conv5."""
    lrn_param = format_block(
        "lrn_param", "local_size: 3 alpha: 0.00005 norm_region: WITHIN_CHANNEL"
    )
    for stage, channel_count, kernel_size, pad in ((1, 96, 7, 3), (2, 256, 5, 2)):
        add_conv_relu(writer, stage, channel_count, kernel_size=kernel_size, pad=pad, stride=2)
        writer.add_layer(f"norm{stage}", "LRN", lrn_param)
        writer.add_max_pooling(f"pool{stage}", kernel_size=3, pad=1)
    for stage, channel_count in ((3, 384), (4, 384), (5, 256)):
        add_conv_relu(writer, stage, channel_count)


VGG16 = replace(VGG16_TEMPLATE, name="VGG_ILSVRC_16_layers")
VGG_M = ModelTemplate(
    name="VGG_CNN_M_1024",
    add_backbone=add_vgg_m_backbone,
    add_head=partial(add_fc_head, sizes=(4096, 1024), dropout="dropout_ratio: 0.5"),
    rpn_channels=256,
    pooled_size=6,
)
ZF = ModelTemplate(
    name="ZF",
    add_backbone=add_zf_backbone,
    add_head=partial(
        add_fc_head, sizes=(4096, 4096), dropout="dropout_ratio: 0.5 scale_train: false"
    ),
    rpn_channels=256,
    pooled_size=6,
    pooling_name="roi_pool_conv5",
    pooling_top="roi_pool_conv5",
    class_loss_top="cls_loss",
    box_loss_top="bbox_loss",
    class_loss_fields=("loss_param { ignore_label: -1 }",),
)
RESNET = ModelTemplate(
    name="ResNet-50",
    add_backbone=RESNET50.add_backbone,
    add_head=RESNET50.add_head,
    rpn_channels=512,
    pooling="ROIAlign",
    pooled_size=14,
    pooling_name="roi_pool",
    pooling_top="roi_pool",
)


def adapt_to_coco(template: ModelTemplate, fc7_size: int) -> ModelTemplate:
    """Return `template` as py-faster-rcnn has it for COCO: with small anchors and no dropout."""
    add_head = partial(add_fc_head, sizes=(4096, fc7_size))
    return replace(template, add_head=add_head, class_count=81, anchor_scales=(4, 8, 16, 32))


@dataclass(frozen=True)
class BundledModel:
    """One directory of prototxts."""

    directory: str
    """Relative to models/. Its second component gives the snapshot prefix."""
    template: ModelTemplate
    recipe: str
    solver_overrides: dict[str, object] = field(default_factory=dict)

    def format_solver(self, stage: TrainingStage) -> str:
        """Return the text of the stage's solver, which has py-faster-rcnn's defaults."""
        backbone = self.directory.split("/")[1].lower().replace("-", "")
        fields = {
            "train_net": f"models/{self.directory}/{stage.net_file}",
            "base_lr": 0.001,
            "lr_policy": "step",
            "gamma": 0.1,
            "stepsize": STEP_SIZES[stage.component],
            "momentum": 0.9,
            "weight_decay": 0.0005,
            "iter_size": 1,
            "display": 20,
            "average_loss": 100,
            "snapshot_prefix": f"{backbone}_{stage.component}",
        }
        return format_flat_message(fields | self.solver_overrides)


COCO_VGG16 = adapt_to_coco(VGG16, fc7_size=4096)
COCO_VGG_M = adapt_to_coco(VGG_M, fc7_size=1024)
ALT_OPT_ZF = replace(ZF, rpn_names=RpnNames("rpn_conv1", "rpn_conv1", "rpn_relu1"))
DEMO = replace(TINY_TEMPLATE, class_count=4, anchor_scales=(2, 3, 4), anchor_ratios=(1,))
MODELS = [
    BundledModel("pascal_voc/VGG16/faster_rcnn_end2end", VGG16, "end2end", {"iter_size": 2}),
    BundledModel("pascal_voc/VGG16/faster_rcnn_alt_opt", VGG16, "alt_opt"),
    BundledModel("pascal_voc/VGG16/fast_rcnn", VGG16, "fast_rcnn"),
    BundledModel("pascal_voc/VGG_CNN_M_1024/faster_rcnn_end2end", VGG_M, "end2end"),
    BundledModel("pascal_voc/VGG_CNN_M_1024/faster_rcnn_alt_opt", VGG_M, "alt_opt"),
    BundledModel("pascal_voc/VGG_CNN_M_1024/fast_rcnn", VGG_M, "fast_rcnn"),
    BundledModel("pascal_voc/ZF/faster_rcnn_end2end", ZF, "end2end", {"iter_size": 2}),
    BundledModel("pascal_voc/ZF/faster_rcnn_alt_opt", ALT_OPT_ZF, "alt_opt"),
    BundledModel("pascal_voc/ZF/fast_rcnn", ZF, "fast_rcnn"),
    BundledModel(
        "pascal_voc/ResNet-50/faster_rcnn_end2end",
        RESNET,
        "end2end",
        {"weight_decay": 0.0001, "iter_size": 2, "warmup_iter": 100, "clip_gradients": 20},
    ),
    BundledModel(
        "coco/VGG16/faster_rcnn_end2end",
        COCO_VGG16,
        "end2end",
        {"iter_size": 2, "stepsize": 350000},
    ),
    BundledModel("coco/VGG16/fast_rcnn", COCO_VGG16, "fast_rcnn", {"stepsize": 200000}),
    BundledModel(
        "coco/VGG_CNN_M_1024/faster_rcnn_end2end", COCO_VGG_M, "end2end", {"stepsize": 350000}
    ),
    BundledModel("coco/VGG_CNN_M_1024/fast_rcnn", COCO_VGG_M, "fast_rcnn", {"stepsize": 200000}),
    BundledModel("rpn_prototxts/VGG16", VGG16, "matlab_rpn", {"max_iter": 80000}),
    BundledModel("fast_rcnn_prototxts/VGG16", VGG16, "matlab_fast_rcnn", {"max_iter": 40000}),
    BundledModel(
        "demo/tiny/faster_rcnn_end2end",
        DEMO,
        "end2end",
        {"base_lr": 0.003, "stepsize": 2400, "clip_gradients": 10, "display": 200},
    ),
]


def generate_files() -> Iterator[tuple[Path, str]]:
    """Yield the path and the text of each prototxt."""
    for model in MODELS:
        recipe = RECIPES[model.recipe]
        texts = recipe.generate_nets(model.template)
        for stage in recipe.stages:
            texts[stage.solver_file] = model.format_solver(stage)
        for file_name, text in texts.items():
            yield Path(__file__).parent / model.directory / file_name, HEADER + text


if __name__ == "__main__":
    for path, text in generate_files():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
