"""NumPy code that calls SciPy and scikit-learn: the truth against their own float64 results."""

import mpmath
import numpy as np
import pytest
from differential import assert_agrees, exact_values, function_of
from scipy import special, stats
from scipy.spatial import distance

from stablab.tracing.numpy import ADAPTER

ROWS = np.array([[0.3, -1.7, 2.6, 0.55, 0.9, 0.45], [1.2, 0.45, -2.2, 0.45, -0.8, 3.4]])
START = "u, v, m, p = x[:3], x[3:], x.reshape(3, 2), np.abs(x) / 4"
METRICS = """euclidean sqeuclidean cityblock chebyshev cosine correlation canberra braycurtis
hamming"""
SCIPY = """
    *(d.cdist(m.T, x[::-1].reshape(2, 3), k) for k in METRICS.split())
    *(getattr(d, k)(u, v, w=p[:3]) for k in METRICS.split())
    *(d.pdist(m.T, k, w=p[:3]) for k in METRICS.split()), d.pdist(m, "minkowski", p=3, w=p[:2])
    d.pdist(m, "seuclidean"), d.pdist(m, "mahalanobis", VI=m.T @ m), d.pdist(m, d.cityblock)
    d.pdist(p.reshape(2, 3), "jensenshannon"), d.jensenshannon(p[:3], p[3:]), d.squareform(u)
    d.directed_hausdorff(m, m[:2] ** 2)[0], d.squareform(d.squareform(u)), d.jaccard(u > 0, v > 0)
    np.partition(x, 2)[2], x[np.argpartition(x, -1)[-1]], np.unique(x).sum()
    *np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    sp.stdtr(3, x), sp.chdtr(3, p), sp.chdtrc(3, p), sp.fdtr(3, 5, p), sp.fdtrc(3, 5, p)
    sp.gdtr(2, 3, p), sp.pdtr(2, p), sp.pdtrc(2, p), sp.bdtr(2, 5, p), sp.bdtrc(2, 5, p)
    sp.poch(p, x), sp.binom(x, 2.5), sp.boxcox(p, x), sp.powm1(p, x), sp.pseudo_huber(p, x)
    stats.norm.logcdf(x, 1, p), stats.gamma.logpdf(x, u[0]), stats.t(3, scale=2).logcdf(x)
    stats.beta.logcdf(x, 2, p), stats.beta.pdf(x, 2, 3), stats.genextreme.logsf(x, p)
    stats.truncnorm.logpdf(x, -1, 3), stats.truncnorm.logcdf(x, 0.4, 3)
    stats.binom.logcdf(2, 5, p), stats.binom.pmf(2, 5, p), stats.nbinom.logcdf(2, 5, p)
    stats.entropy(p), stats.zscore(x), stats.skew(x), stats.gmean(p), stats.poisson.logpmf(3, p)
    stats.multivariate_normal.logpdf(x[:2], x[2:4], m.T @ m)
"""
SKLEARN = """
    metrics.r2_score(u, v), metrics.mean_poisson_deviance(p[:3], p[3:])
    metrics.median_absolute_error(u, v), metrics.mean_squared_error(u, v, sample_weight=p[:3])
    pairwise.rbf_kernel(m), pairwise.laplacian_kernel(m), pairwise.cosine_similarity(m, m[:2] + 1)
    pairwise.chi2_kernel(p.reshape(3, 2)), pairwise.haversine_distances(m / 4, m[:1] / 5)
"""


@pytest.mark.parametrize("case", SCIPY.strip().splitlines(), ids=str.strip)
def test_the_truth_is_scipys_own(case):
    names = {"np": np, "d": distance, "sp": special, "stats": stats, "METRICS": METRICS}
    assert_agrees(ADAPTER, function_of(f"{START}; {case.strip()}", **names), ROWS)


@pytest.mark.parametrize("case", SKLEARN.strip().splitlines(), ids=str.strip)
def test_the_truth_is_scikit_learns_own(case):
    metrics = pytest.importorskip("sklearn.metrics")
    names = {"np": np, "metrics": metrics, "pairwise": metrics.pairwise}
    assert_agrees(ADAPTER, function_of(f"{START}; {case.strip()}", **names), ROWS)


@pytest.mark.parametrize(
    ("function", "x", "probability"),
    [
        (stats.laplace.logcdf, -800, lambda: mpmath.exp(-800) / 2),
        (lambda a: stats.gamma.logcdf(1, a), 244, lambda: mpmath.gammainc(244, 0, 1, True)),
    ],
)
def test_a_tail_that_underflows_in_scipy_has_its_true_logarithm(function, x, probability):
    trace = ADAPTER.trace(function, {"x": np.array(float(x))})
    (exact,) = exact_values(trace.outputs, x=np.array([float(x)]))
    assert exact.near[0] == pytest.approx(float(mpmath.log(probability())), rel=1e-14)
