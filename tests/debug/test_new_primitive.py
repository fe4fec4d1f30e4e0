"""One row in the table of primitives is all that the finders need to enter a new one.

The line at fault ends in `# origin`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

import optax_gradguard as gg
from optax_gradguard._jax.nests import Body, Call, Loop, Switch
from optax_gradguard._jax.primitives import NESTS

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

X = np.float32([9, 2.5])


def made_up(name, meaning):
    """Applies a new primitive to functions of one array. `meaning(functions, ...)` says how."""
    primitive = Primitive(name)

    def run(*operands, parts):
        return meaning([lambda x, part=part: jaxpr_as_fun(part)(x)[0] for part in parts], *operands)

    def jvp(primals, tangents, *, parts):
        function = functools.partial(run, *primals[:-1], parts=parts)
        return jax.jvp(function, primals[-1:], tangents[-1:])

    # An implementation in plain Python would be traced, and entered with no row.
    primitive.def_impl(functools.partial(run))
    primitive.def_effectful_abstract_eval(lambda *avals, parts: (avals[-1], parts[-1].effects))
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp

    def apply(functions, *operands):
        parts = tuple(jax.make_jaxpr(function)(operands[-1]) for function in functions)
        return primitive.bind(*operands, parts=parts)

    return apply


labelled = made_up("labelled", lambda parts, label, x: parts[0](x))
either = made_up("either", lambda parts, index, x: lax.switch(index, parts, x))
thrice = made_up("thrice", lambda parts, x: lax.fori_loop(0, 3, lambda _, x: parts[0](x), x))

ROWS = {
    "labelled": lambda eqn: Call(Body(eqn.params["parts"][0], [1])),
    "either": lambda eqn: Switch(tuple(Body(part, [1]) for part in eqn.params["parts"])),
    "thrice": lambda eqn: Loop(Body(eqn.params["parts"][0], [0]), 0, 1, length=3),
}
USES = {
    "labelled": lambda function, x: labelled([function], 7, x - 2),
    "either": lambda function, x: either([jnp.exp, function], 1, x - 2),
    "thrice": lambda function, x: thrice([function], x),
}


@pytest.fixture(params=ROWS)
def name(request, monkeypatch):
    monkeypatch.setitem(NESTS, request.param, ROWS[request.param])
    return request.param


def drain(x):
    return jnp.sqrt(x - 1)  # origin


def test_with_no_row_the_search_ends_at_the_primitive():
    assert gg.find_step_origin(functools.partial(USES["thrice"], drain), X).primitive == "thrice"


def test_a_nan_is_found_inside_it(name):
    origin = gg.find_nan_origin(lambda x: USES[name](drain, x).sum(), X)
    assert origin.source.endswith("# origin"), origin
    assert (origin.primitive, origin.index) == ("sqrt", (1,))
    # The second element goes from 2.5 to 1.22 and 0.47.
    assert origin.iterations == ((2,) if name == "thrice" else ())


def test_a_step_is_searched_without_the_effects_inside_it(name):
    calls = []

    def noisy(x):
        jax.debug.callback(calls.append, x)
        io_callback(calls.append, None, x)
        return drain(x)

    origin = gg.find_step_origin(functools.partial(USES[name], noisy), X)
    jax.effects_barrier()
    assert origin.source.endswith("# origin"), origin
    assert not calls


def test_a_dead_gradient_is_found_inside_it(name):
    def coarse(x):
        return jnp.round(x)  # origin

    origin = gg.find_zero_origin(lambda x: USES[name](coarse, x).sum(), X)[""]
    assert origin.source.endswith("# origin"), origin
    assert "round is flat" in origin.hint
