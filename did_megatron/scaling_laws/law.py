"""Fits a bound against parameters and tokens, in the form of Hoffmann et al. (2022), and says how sure the fit is."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from did_megatron.errors import InputError

_RESAMPLES = 200
_QUANTILES = (0.05, 0.95)
_FEWEST_LEVELS = 3  # of size, and of tokens: each term has a scale and an exponent, and they share the floor
_FEWEST_POINTS = 8
_LEVEL_RATIO = 1.2  # values that are closer count as one
_MAX_CORRELATION = 0.97
_EXPONENTS = (0.02, 2.0)
_MAX_MISFIT = 0.03  # the root mean square of the relative errors
_MAX_BOUND_SPREAD = 1.15  # this and the next are the ratio of an interval's ends
_MAX_SIZE_SPREAD = 10


class Undetermined(InputError):
    """The points do not support the answer that was asked for."""


class Point(BaseModel):
    """A finished run."""

    run: str
    parameters: int  # the layers' weights, as in the paper's count of FLOPs
    tokens: int  # clean ones
    flops: float
    bound: float


class Law(NamedTuple):
    """bound = floor + size_scale / parameters^size_exponent + data_scale / tokens^data_exponent."""

    floor: float
    size_scale: float
    size_exponent: float
    data_scale: float
    data_exponent: float

    def bound(self, parameters: Any, tokens: Any) -> Any:
        from_size = self.size_scale / parameters**self.size_exponent
        return self.floor + from_size + self.data_scale / tokens**self.data_exponent

    def best_parameters(self, product: float) -> float:
        """The size with the lowest bound, if parameters x tokens is `product`."""
        balance = self.size_exponent * self.size_scale / (self.data_exponent * self.data_scale)
        return (balance * product**self.data_exponent) ** (1 / (self.size_exponent + self.data_exponent))


class Interval(NamedTuple):
    """A value with its 90% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


class Optimum(NamedTuple):
    """The best use of some FLOPs."""

    parameters: Interval
    tokens: Interval
    bound: Interval


class Fit(BaseModel):
    """A law, and the laws of resamples of its points."""

    law: Law
    resampled: list[Law]
    misfit: float  # the root mean square of the points' relative errors
    flops_factor: float  # FLOPs over parameters x tokens: 6 x the share of the tokens that the network reads

    def estimate(self, quantity: Callable[[Law], float]) -> Interval:
        low, high = np.quantile([quantity(law) for law in self.resampled], _QUANTILES)
        return Interval(float(quantity(self.law)), float(low), float(high))

    def bound(self, parameters: float, tokens: float) -> Interval:
        bound = self.estimate(lambda law: law.bound(parameters, tokens))
        if bound.high > _MAX_BOUND_SPREAD * bound.low:
            raise Undetermined(f"so far out, the bound could be from {bound.low:.3g} to {bound.high:.3g}")
        return bound

    def optimum(self, flops: float) -> Optimum:
        product = flops / self.flops_factor
        size = self.estimate(lambda law: law.best_parameters(product))
        if size.high > _MAX_SIZE_SPREAD * size.low:
            raise Undetermined(f"so far out, the best size could be from {size.low:.2g} to {size.high:.2g}")
        tokens = Interval(product / size.value, product / size.high, product / size.low)
        return Optimum(size, tokens, self.bound(size.value, tokens.value))


def fit_law(points: list[Point]) -> Fit:
    """Least squares on the logarithms, with a bootstrap over the points. Raises `Undetermined`, with the cause."""
    table = np.array([(point.parameters, point.tokens, point.bound) for point in points], float).reshape(-1, 3)
    if len(table) < _FEWEST_POINTS:
        raise Undetermined(f"five coefficients need at least {_FEWEST_POINTS} runs, and there are {len(table)}")
    if problem := _design_problem(table):
        raise Undetermined(problem)
    centre = np.exp(np.log(table).mean(0))
    centred = table / centre  # so that the coefficients are all near 1
    starts = (Law(0.5, 0.25, first, 0.25, second) for first, second in itertools.product((0.1, 0.4, 1.0), repeat=2))
    best = min((_least_squares(centred, start) for start in starts), key=lambda law: _misfit(law, centred))
    if (misfit := _misfit(best, centred)) > _MAX_MISFIT:
        raise Undetermined(f"the bounds follow no power law, which misses them by {misfit:.1%}: look for a bad run")

    rng = np.random.default_rng(0)
    resamples = (rng.choice(centred, len(centred)) for _ in range(20 * _RESAMPLES))
    usable = itertools.islice((rows for rows in resamples if not _design_problem(rows)), _RESAMPLES)
    laws = [_least_squares(rows, best) for rows in usable]
    if len(laws) < _RESAMPLES:
        raise Undetermined("the fit rests on single runs: add sizes, budgets or seeds")
    fit = Fit(
        law=_uncentred(best, centre),
        resampled=[_uncentred(law, centre) for law in laws],
        misfit=misfit,
        flops_factor=float(np.mean([point.flops / point.parameters / point.tokens for point in points])),
    )
    _check_terms(fit, table)
    return fit


def _design_problem(table: np.ndarray) -> str | None:
    logs = np.log(table[:, :2].T)
    for name, values in zip(("sizes", "numbers of tokens"), logs, strict=True):
        if (count := _levels(values)) < _FEWEST_LEVELS:
            return f"a fit needs {_FEWEST_LEVELS} {name} that differ by a fifth or more, and there are {count}"
    if abs(np.corrcoef(logs)[0, 1]) > _MAX_CORRELATION:
        return "size and tokens change together, so their effects cannot be told apart: add budgets"
    return None


def _levels(logs: np.ndarray) -> int:
    levels = [-np.inf]
    for value in np.sort(logs):
        if value >= levels[-1] + np.log(_LEVEL_RATIO):
            levels.append(value)
    return len(levels) - 1


def _check_terms(fit: Fit, table: np.ndarray) -> None:
    """Refuses a term that the points do not show, or whose exponent they leave open."""
    least = table.min(0)
    most = table.max(0)
    lowest = fit.law.bound(most[0], most[1])
    terms = (
        ("size", fit.law.bound(least[0], most[1]), fit.law.size_exponent),
        ("tokens", fit.law.bound(most[0], least[1]), fit.law.data_exponent),
    )
    for name, highest, exponent in terms:
        if highest / lowest - 1 < max(3 * fit.misfit, 1e-3):
            raise Undetermined(f"the bound falls with {name} by no more than its noise: widen that range")
        if not 1.01 * _EXPONENTS[0] < exponent < 0.99 * _EXPONENTS[1]:
            raise Undetermined(f"the exponent of {name} runs to its limit of {exponent:.2f}: widen that range")


def _errors(law: Law, table: np.ndarray) -> np.ndarray:
    return np.log(law.bound(table[:, 0], table[:, 1]) / table[:, 2])


def _misfit(law: Law, table: np.ndarray) -> float:
    return float(np.sqrt(np.mean(_errors(law, table) ** 2)))


def _least_squares(table: np.ndarray, start: Law) -> Law:
    from scipy.optimize import least_squares

    lowest = Law(0, 1e-9, _EXPONENTS[0], 1e-9, _EXPONENTS[0])
    highest = Law(np.inf, np.inf, _EXPONENTS[1], np.inf, _EXPONENTS[1])
    result = least_squares(lambda values: _errors(Law(*values), table), start, bounds=(lowest, highest))
    return Law(*result.x.tolist())


def _uncentred(law: Law, centre: np.ndarray) -> Law:
    parameters, tokens, bound = centre.tolist()
    return law._replace(
        floor=law.floor * bound,
        size_scale=law.size_scale * bound * parameters**law.size_exponent,
        data_scale=law.data_scale * bound * tokens**law.data_exponent,
    )
