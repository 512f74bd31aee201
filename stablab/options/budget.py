"""How much work a study may do. It is counted, not timed, so that a seed gives one result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Work is counted as `Formula.work` counts that of one input."""

    work: int = 2**24  # on the inputs of one format, unless --samples says how many
    work_if_inferred: int = 2**21  # where large shapes were only guessed
    # Whether it keeps to what a first look needs: a row's worst verdict alone, mostly plausible
    # inputs, one long row without gradients, smaller settings, and no check of the truth's rungs.
    is_brief: bool = False
    most_bits: int = 2**14  # of an exact value
    most_bits_in_float64: int = 2**14  # or of one that is printed
    most_nudged: int = 64  # inputs, each of which costs three more exact gradients at every kink
    limit_work: int = 2**20  # for one step of a batch's limits
    single_moves: int = 64  # inputs that the sensitivity moves one by one
    steps: int = 0  # times that it repeats what looks like an update, unless --steps says


# Its bits allow for a cancellation down to the smallest subnormal.
SCAN_BUDGET = Budget(
    work=2**16,
    work_if_inferred=2**16,
    is_brief=True,
    most_bits=512,
    most_bits_in_float64=1280,
    most_nudged=16,
    limit_work=2**18,
    single_moves=8,
    steps=4096,
)
