"""The failures that belong to optimal transport."""


class InfeasibleError(ValueError):
    """The forbidden pairs (infinite costs) leave no plan with the required marginals."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it reached its tolerance."""
