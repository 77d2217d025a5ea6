"""A tour on real data: give one photograph the colours of another, check the answer, and rank.

The photographs are scikit-learn's samples, from the Flickr accounts danielbuechele (the temple) and
vultilion (the flower), under CC BY 2.0. The patients are those of Efron, Hastie, Johnstone and
Tibshirani (2004), "Least Angle Regression".
"""

import importlib
import importlib.util
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import rankdata
from sklearn.datasets import load_diabetes, load_sample_image

import otxp

N, EPS = 2000, 0.005
PICTURE = Path(__file__).resolve().parents[1] / "build" / "demo.png"


def installed_libraries():
    for name in "numpy", "torch", "jax.numpy", "cupy":
        package = name.partition(".")[0]
        if importlib.util.find_spec(package):
            module = importlib.import_module(name)
            if package != "cupy" or module.cuda.is_available():
                yield package, module


def solve_on_each_library(x, y):
    print(f"Transport between {N} colours of each photograph, float32, eps = {EPS}")
    print(
        f"  {'library':8}{'first call':>11}{'second':>9}{'passes':>8}{'error':>9}   exact cost in"
    )
    for name, xp in installed_libraries():
        cloud, seconds = otxp.PointCloud(xp.asarray(x), xp.asarray(y)), []
        for _ in range(2):  # The first call may compile.
            start = time.perf_counter()
            solution = otxp.sinkhorn(cloud, eps=EPS)
            error = float(solution.error)  # This waits for the device.
            seconds.append(time.perf_counter() - start)
        lower, upper = map(float, otxp.certify(solution))
        print(
            f"  {name:8}{seconds[0]:9.2f} s{seconds[1]:7.2f} s{int(solution.n_iter):8}{error:9.1e}"
            f"   [{lower:.4f}, {upper:.4f}]"
        )


def check_against_the_linear_program(x, y):
    cloud = otxp.PointCloud(x.astype(float), y.astype(float))
    exact = otxp.emd(cloud, method="lp").value
    print(f"\nOn {len(x)} of those colours, the linear program gives {exact:.5f}")
    for eps in 0.05, 0.005, 0.0005:
        lower, upper = otxp.certify(otxp.sinkhorn(cloud, eps=eps))
        print(f"  eps = {eps:<7} certifies [{lower:.5f}, {upper:.5f}]")
        assert lower <= exact <= upper


def rank_patients():
    bmi = load_diabetes(scaled=False).data[:, 2]
    rows = {"value": bmi, "scipy.stats.rankdata": rankdata(bmi)}
    rows |= {f"soft_rank, eps = {eps}": otxp.soft_rank(bmi, eps=eps) for eps in (0, 0.001, 0.1)}
    print(f"\nBody mass index of the first 6 of {len(bmi)} patients, and their ranks among all")
    for name, row in rows.items():
        print(f"  {name:24}" + "".join(f"{entry:7.1f}" for entry in row[:6]))


def recolour(image, palette):
    eps = 0.05  # A sharper plan would tear the sky between the flower's two main colours.
    x, y, start = image.reshape(-1, 3), palette.reshape(-1, 3), time.perf_counter()
    solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=eps)
    print(
        f"\nTransport between all {len(x):,} pixels of each photograph: error "
        f"{solution.error:.1e} in {time.perf_counter() - start:.1f} s, compiling included"
    )
    return solution.transport().reshape(image.shape).clip(0, 1)


def main():
    temple, flower = (load_sample_image(f"{n}.jpg") / np.float32(255) for n in ("china", "flower"))
    rng = np.random.default_rng(0)
    x, y = (rng.choice(image.reshape(-1, 3), N, replace=False) for image in (temple, flower))
    solve_on_each_library(x, y)
    check_against_the_linear_program(x[:150], y[:150])
    rank_patients()

    pictures = {"source": temple, "palette": flower, "recoloured": recolour(temple, flower)}
    figure, axes = plt.subplots(1, 3, figsize=(18, 4.5), layout="constrained")
    for ax, (title, picture) in zip(axes, pictures.items(), strict=True):
        ax.imshow(picture)
        ax.set(title=title, xticks=[], yticks=[])
    figure.supxlabel("Photographs: danielbuechele and vultilion on Flickr, CC BY 2.0", size="small")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE)
    print(f"The recoloured photograph: {PICTURE}")


if __name__ == "__main__":
    main()
