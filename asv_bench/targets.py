"""Targets. Each judges a case from the rows of its group, keyed by (case, label)."""

from dataclasses import dataclass


def _verdict(met):
    return "met" if met else "**missed**"


@dataclass(frozen=True)
class Faster:
    """``label`` is ``factor`` times faster than every counted peer whose label starts so."""

    label: str
    factor: float
    than: str = ""

    def __str__(self):
        return f"{self.label} at least {self.factor:g} x as fast as {self.than or 'every peer'}"

    def judge(self, case, rows):
        peers = [
            row
            for (name, label), row in rows.items()
            if name == case and label.startswith(self.than) and not label.startswith("otxp")
            if row["status"] in ("ok", "cut off")
        ]
        if not peers:
            return "no peer reached the error", "open"
        best = min(peers, key=lambda row: row["seconds"])
        ratio, bound = best["seconds"] / rows[case, self.label]["seconds"], best["status"] != "ok"
        verdict = "open" if bound and ratio < self.factor else _verdict(ratio >= self.factor)
        return f"{'> ' * bound}{ratio:.2f} x {best['label']}", verdict


@dataclass(frozen=True)
class AtMost:
    """A column of ``label``'s row is at most ``bound``, or that many times another row's."""

    label: str
    column: str
    bound: float
    of_label: str | None = None
    of_case: str | None = None

    def __str__(self):
        other = self.of_label or self.of_case
        times = f" x that of {other}" if other else ""
        return f"{self.label}: {self.column} at most {self.bound:g}{times}"

    def judge(self, case, rows):
        value = rows[case, self.label][self.column]
        if self.of_label or self.of_case:
            other = rows.get((self.of_case or case, self.of_label or self.label), {})
            if other.get("status") != "ok":
                return "nothing to compare with", "open"
            value /= other[self.column]
        return f"{value:.4g}", _verdict(value <= self.bound)


@dataclass(frozen=True)
class Later:
    """``label`` takes at most ``seconds`` longer than it does in another case."""

    label: str
    seconds: float
    than_case: str

    def __str__(self):
        return f"{self.label}: at most {self.seconds:g} s longer than in {self.than_case}"

    def judge(self, case, rows):
        if (other := rows.get((self.than_case, self.label), {})).get("status") != "ok":
            return "nothing to compare with", "open"
        more = rows[case, self.label]["seconds"] - other["seconds"]
        return f"{more:.2f} s", _verdict(more <= self.seconds)


@dataclass(frozen=True)
class Converges:
    """``label`` reaches the case's error, which every target asks before it is judged."""

    label: str

    def __str__(self):
        return f"{self.label} reaches the error"

    def judge(self, case, rows):
        return f"{max(rows[case, self.label]['errors'].values()):.1e}", "met"


def judge(target, case, rows):
    """What was measured, and the verdict."""
    status = rows[case, target.label]["status"]
    return target.judge(case, rows) if status == "ok" else (status, _verdict(False))


def has_miss(case, rows):
    """Whether a target that was measured has been missed."""
    measured = (target for target in case.targets if (case.name, target.label) in rows)
    return any(judge(target, case.name, rows)[1] == _verdict(False) for target in measured)
