"""Elementwise operations and column sums."""

from abc import abstractmethod

from caffe_lite.backends.device import Array, Device
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue


class ElementwiseOps(Device):
    """Operations whose inputs and outputs share one shape and layout, unless stated otherwise."""

    @abstractmethod
    def add(self, a: Array, b: Array, out: Array, epilogue: Epilogue = NO_EPILOGUE) -> None:
        """Compute out = epilogue(a + b) for (..., C) activations. `out` may be `a` or `b`."""

    @abstractmethod
    def apply_epilogue(self, x: Array, epilogue: Epilogue, out: Array) -> None:
        """Compute out = epilogue(x) for (..., C) activations. `out` may be `x`."""

    def apply_epilogue_in_place(self, y: Array, epilogue: Epilogue) -> None:
        """Apply `epilogue` to the (..., C) activation `y`. The identity launches no kernel."""
        if not epilogue.is_identity:
            self.apply_epilogue(y, epilogue, y)

    @abstractmethod
    def apply_relu_mask(
        self, mask_source: Array, x: Array, out: Array, negative_slope: float
    ) -> None:
        """Write x where mask_source > 0, and negative_slope * x elsewhere. `out` may be `x`.

        The arrays are activations of any shape. With `mask_source` equal to x, this is ReLU's
        forward pass. With the top's gradient as x, it is the backward pass.
        """

    def apply_prelu(self, mask_source: Array, x: Array, negative_slopes: Array, out: Array) -> None:
        """Do the same as `apply_relu_mask` for (..., C) float32 arrays and (C,) slopes."""
        positive_part = self.get_workspace("prelu", x.shape)
        self.apply_relu_mask(mask_source, x, positive_part, 0)
        self.xp.subtract(x, positive_part, out=out)
        self.apply_epilogue(out, Epilogue(scale=negative_slopes), out)
        self.add(positive_part, out, out)

    @abstractmethod
    def apply_dropout(
        self, x: Array, out: Array, rng_key: Array, ratio: float, scale: float
    ) -> None:
        """Write scale * x where a random number in [0, 1) is at least `ratio`, and 0 elsewhere.

        x and `out` are activations of any shape. On every device, the number depends only on the
        element's index and on `rng_key`, which is (1,) uint64.
        """

    @abstractmethod
    def sum_columns(self, matrix: Array, out: Array, accumulate: bool) -> None:
        """Sum each column of the (M, N) activation `matrix` into the (N,) float32 `out`."""
