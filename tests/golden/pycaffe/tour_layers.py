"""Python layers in the styles that users write them."""

import caffe
import numpy as np


class Batches(caffe.Layer):
    """Loads in reshape, and has a top that only setup fills."""

    def setup(self, bottom, top):
        self.rows, self.turn = int(self.param_str), 100 * self.phase
        top[2].reshape(1)
        top[2].data[0] = 7

    def reshape(self, bottom, top):
        size = self.rows * 2 * 3 * 3
        self.values = np.sin(np.arange(size) + self.turn).reshape(self.rows, 2, 3, 3)
        top[0].reshape(*self.values.shape)
        top[1].reshape(self.rows, 3)

    def forward(self, bottom, top):
        top[0].data[...] = self.values
        top[1].data[...] = self.values[:, 0, 0]
        self.turn += 1

    def backward(self, top, propagate_down, bottom):
        pass


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = 1.5

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data[:, None, None]

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum((0, 2, 3))
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data[:, None, None]


class Squash(caffe.Layer):
    """For use in place, where the bottom holds the output."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        top[0].data[...] = np.tanh(bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - bottom[0].data ** 2)


class EarlyLoss(caffe.Layer):
    """Writes its gradient in forward."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        gap = bottom[0].data - bottom[1].data
        top[0].data[0] = (gap**2).sum() / 2
        bottom[0].diff[...] = gap

    def backward(self, top, propagate_down, bottom):
        pass


class Positive(caffe.Layer):
    """Sizes its top in forward."""

    def setup(self, bottom, top):
        top[0].reshape(1, 3)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.kept = np.flatnonzero(bottom[1].data[:, 0] > 0)
        top[0].reshape(len(self.kept), 3)
        top[0].data[...] = bottom[0].data[self.kept]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        bottom[0].diff[self.kept] = top[0].diff


class Keeper(caffe.Layer):
    """Takes its arrays once, and reads a constant bottom in setup."""

    def setup(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
        self.blobs.add_blob(1)
        self.w, self.dw = self.blobs[0].data, self.blobs[0].diff
        self.x, self.dx, self.y, self.dy = bottom[0].data, bottom[0].diff, top[0].data, top[0].diff
        self.w[0] = bottom[1].data[0] / (10 if str(self.phase) in ("0", "1") else 0)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.y[...] = self.blobs[0].data * self.x  # a test net's are replaced by shared ones

    def backward(self, top, propagate_down, bottom):
        self.dw += (self.dy * self.x).sum()
        self.dx[...] = self.w * self.dy


class Join(caffe.Layer):
    """For use in place on two blobs."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        top[0].data[...] += bottom[1].data[:, :, :2, :2]
        top[1].data[...] = 0

    def backward(self, top, propagate_down, bottom):
        pass
