"""The `xp` fixture runs a test on every array library, device and float dtype that is present."""

import os
import re
import sys

import pytest
from backends import BACKENDS, Backend

# For the workers, which start after this. Threads that spin would take the cores from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _fixture(names, dtypes=("float32", "float64")):
    def param(name, dtype):
        # JAX compiles anew for its second dtype, and the strict library's other device is stricter.
        slow = name == "strict" or (name.startswith("jax") and dtype != dtypes[0])
        marks = [pytest.mark.slow] * slow + [pytest.mark.gpu] * (":gpu" in name)
        return pytest.param((name, dtype), id=f"{name}-{dtype}", marks=marks)

    @pytest.fixture(params=[param(name, dtype) for name in names for dtype in dtypes])
    def fixture(request, monkeypatch):
        with Backend(*request.param).activated(monkeypatch) as backend:
            yield backend

    return fixture


def _of(*libraries):
    return [name for name in BACKENDS if name.partition(":")[0] in libraries]


xp = _fixture(BACKENDS)
# For tests that are slow, or that ask for more digits than float32 has.
xp64 = _fixture(BACKENDS, ["float64"])
# The libraries that differentiate, together and alone.
ad = _fixture(_of("torch", "jax"))
ad64 = _fixture(_of("torch", "jax"), ["float64"])
on_jax = _fixture(_of("jax"), ["float64"])
on_torch = _fixture(_of("torch"), ["float64"])


# Each of these compiles for many seconds, and has a quicker neighbour on much the same code.
LONG_COMPILES = re.compile(
    r"test_two_processes_over_loopback"
    r"|test_four_devices"
    r"|test_(entropic_gradients_flow.*|an_entropic_batch_is.*|an_exact_batch_with_junk)\[jax"
    r"|test_(traced_axes_and_eps.*|a_start_from_a_coarser_grid.*|derivatives_for_empty_cells.*)\[jax"
    r"|test_(rho_with_zero_weights|the_barycenter_of_an_image.*|a_held_side_keeps.*)\[jax"
    r"|test_(the_error_allows_for_passes.*|a_root_has_its_derivative.*|two_tight_clusters.*)\[jax"
    r"|test_(ragged_rows_on_every.*|small_eps_tends.*|permutations_and_masks)\[jax"
    r"|test_(certificates_hold_on_hostile.*|a_plan_that_is_nearly_a_permutation)\[jax"
    r"|test_(streamed_fields|against_a_loop|huge_eps)\[jax.*(euclidean-6|streamed|grid)"
    r"|test_(every_field|faults_at_zero_weights.*|jax_second_order)\[jax.*(shape1|value_linear)"
    r"|test_feature_on_cost\[jax.*grid"
    r"|test_export\[(?!plan)"
    r"|test_(sinkhorn_on_a_batch_of_values|gradients_on_pairs|heaviest_entries_rows.*)\[jax"
    r"|test_(one_full_row_and_column.*|emd_on_pairs_and_its_certificate|a_part_of_the_mass)\[jax"
    r"|test_one_graph\[(?!plan|SoftTopK)"
    r"|test_members_of_both_sides\[jax.*(formed|rho|grid)"
    r"|test_(new_points_on_both_sides|batches_and_junk|gradients|a_point_far_beyond_a_huge.*)\[jax"
    r"|test_relative\[jax.*(std|mean|streamed|forbidding)"
    r"|test_feature_on_cost\[jax.*(cloud|alone|unbalanced.*(grid|streamed))"
    r"|test_jax_forward_and_reverse\[.*(unbalanced|clouds)"
    r"|test_(gradients_for_x_and_eps|offsets_and_huge_values_cost_no_digits)\[jax"
    r"|test_the_others_keep_their_ranks_and_gradients\[jax"
    r"|test_feature_on_cost\[jax.*divergence-dense"
    r"|test_(pairwise_(gradients|under_jit)|pad_.*|bad_matrices_under_jit|a_negative_div.*)\[jax"
    r"|test_against_a_loop\[jax.*on_grid"
    r"|test_converged_gradients\[jax.*(True-(cloud|streamed|grid)|False)"
    r"|test_(mapped_tangents|the_gradient_far_from_a_measures_mass|only_iters_has_second.*)\[jax"
    r"|test_partial_((batch.*|(exact_)?gradients)\[jax|traced_masses\[.*sinkhorn)"
    r"|test_values_at_every_depth\[jax.*(0\.5|-3)"
    r"|test_(the_unbalanced_divergence_of_far_discs|a_stale_start_costs_little)\[jax"
    r"|test_(against_plain_iterations|a_new_cost_works.*)\[jax.*(0\.4|rho)"
)


def pytest_itemcollected(item):
    if LONG_COMPILES.match(item.name):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """JAX keeps them all, which comes to gigabytes over the suite."""
    yield
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
