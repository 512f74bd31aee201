from kernels import softplus

import stablab


def test_softplus_is_stable():
    stablab.assert_stable(softplus, dtype="float32", samples=512)
