"""
Fitting a point cloud, in torch and in JAX
==========================================

`otxp.sinkhorn_divergence` is zero between equal clouds and has a gradient for the points, so it
can serve as a loss. One function serves both libraries, and they descend the same way.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import torch

import otxp

# %%
# A small blob is to become a spiral. The target may stay in NumPy: it follows the points to their
# library and device.

n, steps = 150, 30
start = np.random.default_rng(0).normal([-1.2, 0.8], 0.1, (n, 2)).astype(np.float32)
turn = np.sqrt(np.linspace(0.02, 1, n))
target = turn[:, None] * np.stack([np.cos(10 * turn), np.sin(10 * turn)], axis=1)


def loss(x):
    return otxp.sinkhorn_divergence(otxp.PointCloud(x, target), eps=0.01)


# %%
# A point has mass 1 / n, so its gradient is about 2 / n times the way that it has to go. This rate
# takes it a fifth of that way in each step.

rate = 0.1 * n

x, torch_losses, path = torch.tensor(start, requires_grad=True), [], []
optimiser = torch.optim.SGD([x], lr=rate)
for _ in range(steps):
    optimiser.zero_grad()
    value = loss(x)
    value.backward()
    torch_losses.append(value.item())
    path.append(x.detach().numpy().copy())
    optimiser.step()

# %%
# The same in JAX, compiled.

value_and_grad = jax.jit(jax.value_and_grad(loss))
x, jax_losses = jax.numpy.asarray(start), []
for _ in range(steps):
    value, gradient = value_and_grad(x)
    jax_losses.append(float(value))
    x -= rate * gradient

for step in 0, 3, 10, steps - 1:
    print(f"step {step:2}: torch {torch_losses[step]:.5f}, JAX {jax_losses[step]:.5f}")
np.testing.assert_allclose(torch_losses, jax_losses, atol=1e-4)

# %%
# The points spread as they travel, each towards its own part of the target.

_, axes = plt.subplots(1, 4, figsize=(12, 3), sharex=True, sharey=True, layout="constrained")
for ax, step in zip(axes, [0, 3, 10, steps - 1], strict=True):
    ax.scatter(*target.T, 25, "tab:orange")
    ax.scatter(*path[step].T, 6, "tab:blue")
    ax.set(title=f"step {step}", aspect="equal", xticks=[], yticks=[])

_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.semilogy(torch_losses, label="torch")
ax.semilogy(jax_losses, ".", label="JAX")
ax.set(xlabel="step", ylabel="divergence")
ax.legend()
plt.show()
