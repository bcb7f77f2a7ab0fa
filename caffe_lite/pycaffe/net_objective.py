"""A net as one scalar function of its inputs and weights, for checking its gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.net import Net

_EPSILON = float(np.finfo(np.float32).eps)


class NetObjective:
    """The sum of the losses and of the other outputs, each element times a random factor.

    Its variables are the inputs that are not `fixed` and the learnable weights. `blobs` holds them
    by label, such as "input 'x'" or "param 0 of 'conv1'".
    """

    def __init__(
        self,
        net: Net,
        inputs: Mapping[str, Any],
        fixed: Mapping[str, Any],
        rng: np.random.Generator,
    ) -> None:
        self._net = net
        # force_backward asks for every gradient, but a loss rejects a request for its labels'.
        for node, flags in net.plan.propagate_down.items():
            for index, bottom in enumerate(node.bottoms):
                if bottom.name in fixed:
                    flags[index] = False
        random_inputs = {name: _draw_input(net.blobs[name].shape, rng) for name in net.inputs}
        self._inputs: dict[str, Any] = {
            name: np.array(values, None if name in fixed else np.float32, order="C")
            for name, values in {**random_inputs, **inputs, **fixed}.items()
        }
        self._factors: dict[str, Any] = {
            name: rng.standard_normal(output.shape)
            for name, output in net.forward(**self._inputs).items()
            if not net.blob_loss_weights[name]
        }
        self._input_names = {f"input '{name}'": name for name in net.inputs if name not in fixed}
        self.blobs: dict[str, Blob] = {
            label: net.blobs[name] for label, name in self._input_names.items()
        }
        for parameter in net.parameters:
            layer = parameter.owner.layer
            if parameter.lr_mult:
                label = f"param {layer.blobs.index(parameter.blob)} of '{layer.name}'"
                self.blobs[label] = parameter.blob

    def get_values(self, label: str) -> np.ndarray:
        """Return a variable's float32 array, for reading or for writing before the next pass."""
        if label in self._input_names:  # A layer may overwrite the input blob in place.
            return np.asarray(self._inputs[self._input_names[label]])
        return self.blobs[label].data

    def evaluate(self) -> float:
        """Run a forward pass, and return the objective's value."""
        return sum(float(terms.sum()) for terms in self._compute_terms())

    def evaluate_at(self, label: str, indices: np.ndarray, offsets: np.ndarray) -> float:
        """Evaluate with `offsets` added at a variable's flat `indices`.

        Return NaN if a layer rejects those values.
        """
        with suppress(CaffeError), self._add_offsets(label, indices, offsets):
            return self.evaluate()
        return np.nan

    def differentiate_at(self, label: str, index: int, offset: float) -> float:
        """Return backward's gradient for one element, with `offset` added to that element."""
        with self._add_offsets(label, np.array([index]), np.array([offset])):
            return float(self.compute_gradients()[label][index])

    def measure_resolution(self) -> float:
        """Return the rounding error of the largest term.

        A loss near 0 is typically the logarithm of a value near 1, and has that value's error.
        """
        magnitudes = [float(abs(terms).max(initial=0)) for terms in self._compute_terms()]
        return _EPSILON * max([*magnitudes, *map(abs, self._net.blob_loss_weights.values())])

    def compute_gradients(self) -> dict[str, np.ndarray]:
        """Return backward's gradient for each variable, flattened."""
        self.evaluate()
        self._net.clear_param_diffs()
        self._net.backward(**self._factors)
        return {label: blob.diff.flatten() for label, blob in self.blobs.items()}

    @contextmanager
    def _add_offsets(self, label: str, indices: np.ndarray, offsets: np.ndarray) -> Iterator[None]:
        original = self.get_values(label).flat[indices]
        self.get_values(label).flat[indices] = original + offsets
        try:
            yield
        finally:
            self.get_values(label).flat[indices] = original

    def _compute_terms(self) -> list[np.ndarray]:
        self._net.context.pass_index = -1  # Repeats the same random draws in each pass.
        outputs = self._net.forward(**self._inputs)
        products = [outputs[name] * factors for name, factors in self._factors.items()]
        return [*products, self._net.losses.read_host().astype(float)]


def _draw_input(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw values of either sign that keep a distance from 0, where many layers have a kink."""
    return np.asarray(rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape), np.float32)
