"""How much of SciPy and scikit-learn a scan with no flags judges, and how much it certifies.

python benchmarks/coverage_scipy.py [GROUP...]

A function is judged if it has a verdict other than `undecided` in some format. The distributions
are model-chosen as the most used, and were listed before any of them was scanned.
"""

import inspect
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from scipy import stats
from scipy.spatial import distance
from sklearn import metrics
from sklearn.metrics import pairwise

import stablab

CONTINUOUS = """norm t chi2 gamma beta expon uniform lognorm f cauchy laplace logistic weibull_min
pareto truncnorm invgamma gumbel_r genextreme rayleigh skewnorm"""
DISCRETE = "poisson binom bernoulli nbinom geom hypergeom"


def distances(folder):
    """All but the four that test or count."""
    names = [x for x in distance.__all__ if not x.startswith(("is_valid", "num_obs"))]
    return distance.__name__, names


def regression(folder):
    module = "sklearn.metrics._regression"
    functions = inspect.getmembers(metrics, inspect.isfunction)
    return module, [name for name, x in functions if x.__module__ == module]


def kernels(folder):
    return pairwise.__name__, sorted({x.__name__ for x in pairwise.kernel_metrics().values()})


def pairwise_distances(folder):
    functions = inspect.getmembers(pairwise, inspect.isfunction)
    return pairwise.__name__, [k for k, _ in functions if k.endswith("_distances") and k[0] != "_"]


def _calls(file, distributions, methods):
    """A file with a function for each method, whose arguments are x and the shape parameters."""
    lines, names = ["from scipy import stats"], []
    for name in distributions.split():
        parameters = ", ".join(filter(None, ["x", getattr(stats, name).shapes]))
        for method in methods:
            names.append(f"{name}_{method}")
            lines.append(f"def {names[-1]}({parameters}):")
            lines.append(f"    return stats.{name}.{method}({parameters})")
    file.write_text("\n".join(lines) + "\n")
    return str(file), names


def continuous(folder):
    return _calls(folder / "continuous.py", CONTINUOUS, ("logpdf", "logcdf"))


def discrete(folder):
    return _calls(folder / "discrete.py", DISCRETE, ("logpmf", "logcdf"))


GROUPS = (distances, regression, kernels, pairwise_distances, continuous, discrete)


def report(title, result, names):
    rows = defaultdict(list)
    for row in result.results:
        rows[row.target.rpartition(":")[2]].append(row)
    reasons = {x.target.rpartition(":")[2]: x.reason for x in result.skipped}
    judged = [x for x in names if any(row.verdict != "undecided" for row in rows[x])]
    certified = [x for x in judged if all(row.certified for row in rows[x])]
    print(f"{title}: {len(judged)} of {len(names)} judged, {len(certified)} certified")
    for name in names:
        alarms = [x.dtype for x in rows[name] if x.verdict == "unstable" and x.reach != "extreme"]
        if name not in judged:
            why = "undecided" if rows[name] else reasons.get(name, "not found")
            print(f"  {name}: {why.splitlines()[0]}")
        elif name not in certified:
            print(f"  {name}: not certified")
        if alarms:
            print(f"  {name}: unstable at typical or plausible inputs in {', '.join(alarms)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for group in GROUPS:
            if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
                place, names = group(Path(folder))
                report(group.__name__, stablab.scan(place), names)
