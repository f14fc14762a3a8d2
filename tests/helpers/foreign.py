"""Other frameworks' byte layouts in NumPy, written from their descriptions."""

import numpy as np

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_bytes(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def unpacked(packed):
    """The FP4 values of bytes `[..., K/2]`, as `[..., K]`."""
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1)
    return FP4_VALUES[nibbles].reshape(*packed.shape[:-1], -1)


def swizzled(matrix):
    """A matrix of one-byte scales as flat 128x4 tiles."""
    height, width = -(-matrix.shape[0] // 128) * 128, -(-matrix.shape[1] // 4) * 4
    i, j = np.indices(matrix.shape)
    place = 512 * (i // 128 * (width // 4) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
    flat = np.zeros(height * width, np.uint8)
    flat[place] = matrix.view(np.uint8)
    return flat.view(matrix.dtype)
