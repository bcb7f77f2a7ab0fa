"""Minimal py-faster-rcnn checkouts, whose source files tests edit."""

import caffe_lite as caffe
from caffe_lite.config.checkout.anchors import ANCHOR_MODULES
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights

from support.detectors import copy_tiny_model

CONFIG_SOURCE = '''"""Settings, in Python 2."""
import os.path as osp
__C = edict()
cfg = __C
__C.TRAIN = edict()
__C.TRAIN.SCALES = (600,)
__C.TRAIN.BG_THRESH_LO = 0.1
__C.TEST = edict()
__C.TEST.SCALES = (600,)
__C.DEDUP_BOXES = 1./16.
__C.ROOT_DIR = osp.abspath(osp.join(osp.dirname(__file__), '..', '..'))
__C.DATA_DIR = osp.join(__C.ROOT_DIR, 'data')
def report(values):
\tfor key, value in values.iteritems():
\t\ttry: print "%s: %s" % (key,
\t\t                       value)
\t\texcept KeyError, error:
\t\t\traise ValueError, error
'''
ANCHORS_TEMPLATE = """def generate_anchors({parameters}):
    {statement}
    widths = np.round(np.sqrt(base_size * base_size / ratios))
    return to_corners(widths * scales, np.round(widths * ratios) * scales)
if __name__ == '__main__':
    print generate_anchors(8)
"""
LAYER_TEMPLATE = """class Layer(caffe.Layer):
    def setup(self, bottom, top):
        options = yaml.load(self.param_str_)
        sizes = {sizes}
        self.anchors = generate_anchors({arguments})
"""


def write_module(root, module, text):
    """Write the source of a dotted `module` of the checkout at `root`, and return its path."""
    path = root / "lib" / f"{module.replace('.', '/')}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_config(root, edits=""):
    """Write a stock config.py, followed by the statements in `edits`."""
    return write_module(root, "fast_rcnn.config", CONFIG_SOURCE + edits)


def write_anchors(root, parameters="base_size=16, ratios=[0.5, 1, 2]", statement="pass"):
    text = ANCHORS_TEMPLATE.format(parameters=parameters, statement=statement)
    write_module(root, "rpn.generate_anchors", text)


def write_layers(root, sizes, arguments="scales=np.array(sizes)", modules=ANCHOR_MODULES):
    for module in modules:
        write_module(root, module, LAYER_TEMPLATE.format(sizes=sizes, arguments=arguments))


def write_checkout(root):
    """Write a checkout with the tiny model, minus its anchors, and return the model's directory."""
    removal = [("\\n'scales': [2, 3, 4]\\n'ratios': [1]", "")]
    write_config(root)
    return copy_tiny_model(root, train=removal, test=removal)


def configure_training(model_directory, *arguments, **options):
    solver = SolverDefinition.read(model_directory / "solver.prototxt")
    return configure(solver, caffe.TRAIN, *arguments, **options)


def configure_testing(model_directory, *arguments, **options):
    definition = NetDefinition.read(model_directory / "test.prototxt")
    return configure(definition, caffe.TEST, *arguments, **options)


def make_snapshot(settings):
    """Return weights without layers that store `settings`, as a trainer's snapshot does."""
    return Weights([], ModelInfo(["part"], settings=settings))
