"""Gradients by central differences."""

import numpy as np


def differences(fn, args, which, step=1e-6):
    """The gradient of the scalar ``fn(*args)`` for ``args[which]``."""

    def moved(move):
        return fn(*(x + move if k == which else x for k, x in enumerate(args)))

    shape = args[which].shape
    moves = step * np.eye(args[which].size).reshape(-1, *shape)
    return np.reshape([moved(move) - moved(-move) for move in moves], shape) / (2 * step)
