"""Random programs, each with one planted fault that reaches the result and decoys that do not.

A program acts on four lanes, and every statement knows where it moves each lane. The loss reads
only some lanes, so a decoy can be made by the same operation, in the same array, as the fault.
"""

import os
import random

import jax.numpy as jnp
import pytest

from optax_gradguard.debug import find_nan_origin

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", "12")))
LANES = 4

# Each is harmless at 1. The first number breaks its value, and the second only its derivative.
FAULTS = [
    ("jnp.sqrt({})", -1.0, 0.0),
    ("jnp.log({})", -1.0, None),
    ("jnp.arccos(0.5 * {})", 3.0, 2.0),
    ("({}) ** 0.75", -1.0, 0.0),
    ("jnp.exp({})", 200.0, None),
    ("1 / ({})", 0.0, None),
]

# Each keeps a bad lane bad and a good lane good, and moves lane i to lane order[i].
MOVES = [
    ("h = 0.5 * h + 0.1", (0, 1, 2, 3)),
    ("h = jnp.sin(h) + h", (0, 1, 2, 3)),
    ("h = h[::-1]", (3, 2, 1, 0)),
    ("h = jnp.roll(h, 1)", (1, 2, 3, 0)),
    ("h = h[jnp.array([2, 0, 3, 1])]", (1, 3, 0, 2)),
    ("h = h.reshape(2, 2).T.ravel()", (0, 2, 1, 3)),
    ("h = jnp.zeros(4).at[jnp.array([1, 0, 3, 2])].add(h)", (1, 0, 3, 2)),
    ("h = jnp.stack([h, 0.5 * h]).mean(0)", (0, 1, 2, 3)),
    ("h = (h[:, None] @ jnp.full((1, 2), 0.5))[:, 1]", (0, 1, 2, 3)),
    ("h = jnp.where(jnp.arange(4) > 9, jnp.log(-jnp.ones(4)), h)", (0, 1, 2, 3)),
    ("h = jnp.stack([jnp.sqrt(-jnp.ones(4)), h]).at[0].set(0.0).cumsum(0)[1]", (0, 1, 2, 3)),
]

# How to call a block `f(h, t)`, where `t` numbers the visits, and how many times that runs it.
WRAPPERS = [
    ("jax.jit({f})(h, t)", 0),
    ("jax.checkpoint({f})(h, t)", 0),
    ("lax.cond(t >= 0, {f}, lambda h, t: h * jnp.nan, h, t)", 0),
    ("jax.vmap({f}, (0, None))(h[None], t)[0]", 0),
    ("lax.scan(lambda h, i: ({f}(h, 3 * t + i), None), h, jnp.arange(3))[0]", 3),
    ("lax.scan(lambda h, i: ({f}(h, 3 * t + i),) * 2, h, jnp.arange(3))[1][-1]", 3),
    ("lax.fori_loop(0, 3, lambda i, h: {f}(h, 3 * t + i), h)", 3),
]


class RandomProgram:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.expression, forward, backward = rng.choice(FAULTS)
        self.phase = "forward" if backward is None else rng.choice(["forward", "backward"])
        self.lines = ["import jax", "import jax.numpy as jnp", "from jax import lax"]
        self.lines.append("def loss_fn(gain, data):")
        self.lines.append("    h, t = gain * jnp.ones(4), 0")
        self.loops = []
        trace = self.block(depth=rng.randint(1, 3), indent=1)

        # Where the value made at each visit and lane of the planted line ends up.
        ends, visits = {}, 0
        for order in trace:
            if order is None:
                ends |= {(visits, lane): lane for lane in range(LANES)}
                visits += 1
            else:
                ends = {start: order[lane] for start, lane in ends.items()}
        self.visit, self.lane = rng.choice(list(ends))
        self.value = forward if self.phase == "forward" else backward
        read = ends[self.visit, self.lane]
        self.lines.append(f"    return h[{read}]")
        self.clean = jnp.ones((visits, LANES))
        if self.phase == "forward":
            for decoy in rng.sample([start for start in ends if ends[start] != read], 2):
                self.clean = self.clean.at[decoy].set(forward)
        self.data = self.clean.at[self.visit, self.lane].set(self.value)

    def block(self, depth, indent):
        """Writes some statements. Returns the lane moves that they make, with None at the fault."""
        pad = "    " * indent
        trace = self.moves(pad)
        if depth == 0:
            self.lines.append(f"{pad}h = h + {self.expression.format('gain * data[t]')}")
            self.line = len(self.lines)
            trace.append(None)
        else:
            call, trips = self.rng.choice(WRAPPERS)
            self.loops += [trips] if trips else []
            self.lines.append(f"{pad}def block{depth}(h, t):")
            trace += self.block(depth - 1, indent + 1) * (trips or 1)
            self.lines += [f"{pad}    return h", f"{pad}h = {call.format(f=f'block{depth}')}"]
        return trace + self.moves(pad)

    def moves(self, pad):
        chosen = self.rng.choices(MOVES, k=self.rng.randint(0, 2))
        self.lines += [pad + statement for statement, _ in chosen]
        return [order for _, order in chosen]

    @property
    def iterations(self):
        return tuple(self.visit // 3**level % 3 for level in reversed(range(len(self.loops))))


@pytest.mark.usefixtures("standard_promotion", "quick_compiles")
@pytest.mark.parametrize("seed", SEEDS)
def test_finds_the_planted_fault_among_decoys(seed):
    program, namespace = RandomProgram(seed), {}
    source = "\n".join(program.lines)
    exec(compile(source, "<random program>", "exec"), namespace)

    origin = find_nan_origin(namespace["loss_fn"], jnp.array(1.0), program.data)

    context = f"{source}\n{program.data}\n{origin}"
    assert (origin.line, origin.phase) == (program.line, program.phase), context
    assert (origin.iterations, origin.index[-1]) == (program.iterations, program.lane), context
