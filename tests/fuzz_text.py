"""Text for fuzz.py: grown from a grammar, or damaged."""

# Numbers are small, or over every limit: a large one is a fair request for a long run.
NUMBERS = ["0", "1", "2", "3", "-1", "-0.0", "0.5", "1e-400", "1e30", "1e400", "-1e30", "inf"]
NUMBERS += ["-inf", "nan", "1_0", "0x1", "1j", "٣", "½", str(2**63), "9" * 5000]
ODD = ["", " ", "\n", "\0", "\x1b[2J", "\udcff", "é", "[/b]", "$x^{$", "%s{0}", "'", '"', "\\"]
ODD += [*"=:,@*~#[](){}", "[]", "[[]]", "[" * 300, "none", "true", "a" * 300, "__class__"]


def grammar(leaves, forms, *others):
    """Leaves between spaces, and forms between semicolons. Each $ in a form is grown further."""
    return leaves.split(), [*map(str.strip, forms.split(";")), *others]


CONDITIONS = grammar(
    "x x x y y eps n 0 1 2 9 0.5 pi inf 'a' None True np",
    """($ + $); ($ - $); ($ * $); ($ / $); ($ ** $); ($ // $); ($ % $); ($ @ $); ($ << $); ($ & $);
    ($ | $); ($ < $); ($ == $); ($ and $); ($ or $); abs($); all($); any($); sum($); std($); -$;
    sqrt($); exp($); log($); tan($); floor($); round($); diff($); sort($); norm($); len($); max($);
    isnan($); angle($); np.linalg.det($); not $; $[$]; $[$:$]; $.T; $.shape; $.max(); min($, $);
    sum($, axis=$); [$, $]; 0 < $ < $; 9 ** 9 ** $; sum($, axis=0, axis=$)""",
    "$" + " + x" * 600,
    "-" * 900 + "$",
)
LITERALS = grammar(
    "1 2 3 0.5 -1 1e-5 inf nan none true 'a' 2j [] () {} 4,2 0:1 full positive 99999999",
    """[$]; [$, $]; ($, $); {'a': $}; {$: $}; [$] * $; $ + $; -$; complex($, $); $,$; $:$; $ ** $;
    [[$] * 9999] * 9999""",
    "[" * 90 + "$" + "]" * 90,
    "complex(" * 60 + "$" + ", 1)" * 60,
    "[$]" + "+[0]*9999999" * 200,
)
ANNOTATIONS = grammar(
    "int float bool complex Tensor np.ndarray BoolTensor NDArray[np.int64] dtype ... 'a' 0 2 n",
    """list[$]; Optional[$]; Literal[$]; Sequence[$]; tuple[$, $]; tuple[$, ...]; dict[str, $];
    $ | $; Literal[{{}: $}]; Float[Array, '$ $']; Int[Tensor, '*b n=$']; Float[Array, '... $']""",
)
PROSE = grammar(
    "n N 3 ... logits mask sorted one-hot probabilities indices symmetric non-negative image",
    """($, $); shape [$]; $ x $; $-element; covariance matrix $; $ rotation matrix; unit vector $;
    $ in [0, 1]; $, must be positive; sums to 1. $""",
    "$\n    $",
    "(" + "n, " * 99 + "$)",
    *("$" + filler * 1500 + "$" for filler in (" a", " ", ", x", "; x (")),
)
EXAMPLES = grammar(
    "a 1 2 3 0.5 True (2,3) [1,2] [[1.0]] None 99999 'a'",
    """np.array($); np.ones($); np.eye($); np.randn($); $.reshape($, $); $.repeat($, $); $ + $;
    $.unsqueeze($); np.zeros($, $); np.randint(0, $, size=$); $ > $; [$] * $; y=$; **$""",
)
STATEMENTS = ["x['a'], y.values()", "f(y=x, x=y)", "assert_type([x, y], [int, float])", "f(*x)"]
STATEMENTS += [f"assert_rank([x, y], {n})" for n in ("{1, 2}", "-1", "[]", "99", 10**30)]
STATEMENTS += ["x" + " + x" * 600, "x" + ".exp()" * 300]


def damaged(rng, text, pieces=(*NUMBERS, *ODD)):
    """With a few stretches replaced, dropped or repeated."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 1, 1, 3, len(text)])
        middle = rng.choice([rng.choice(pieces), rng.choice(pieces), text[:0], text[start:end] * 2])
        text = text[:start] + middle + text[end:]
    return text


def grown(rng, grammar, depth=3):
    """Text from a grammar: a pair of leaves, and of forms in which each $ is grown further."""
    leaves, forms = grammar
    if not depth or rng.random() < 0.25:
        return rng.choice(leaves if rng.random() < 0.97 else NUMBERS)
    first, *rest = rng.choices(forms, [1 if len(x) < 99 else 0.1 for x in forms])[0].split("$")
    return first + "".join(grown(rng, grammar, depth - 1) + part for part in rest)


def at_times_damaged(rng, text, share=0.3):
    return damaged(rng, text).replace("\0", "") if rng.random() < share else text
