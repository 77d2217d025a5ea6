"""Barycenters by plain iterations. Long double's range holds the kernel without logarithms."""

import numpy as np


def iterates(cost, measures, weights, eps, debias):
    """Yield the histogram and its error, before each step (Janati, Cuturi and Gramfort, 2020)."""
    kernel, weights = np.exp(-cost / eps), weights / weights.sum()
    measures = measures[weights > 0] / measures[weights > 0].sum(1, keepdims=True)
    weights = weights[weights > 0]
    log_v = np.zeros_like(measures)
    while True:
        log_d = weights @ log_v
        v = np.exp(log_v if debias else log_v - log_d)
        sums = v * ((measures / (v @ kernel.T)) @ kernel)
        log_sums = np.log(sums)
        target = weights @ log_sums
        histogram = np.exp(target)
        error = weights @ np.abs(sums - histogram).sum(1)
        if debias:
            d = np.exp(log_d)
            own = d * (kernel @ d)
            error += np.abs(own - histogram).sum()
            target = target + (target - np.log(own)) / 2
        yield histogram / histogram.sum(), error
        log_v = log_v + target - log_sums
