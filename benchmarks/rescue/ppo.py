"""PPO from rejax, on CartPole. Only its optimizers are replaced, and it passes them no loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

_ITERATIONS, _EPOCHS, _MINIBATCHES = 40, 4, 4


@dataclasses.dataclass(frozen=True)
class Ppo:
    """The fields are those of a `Problem`. The loss is the ticks that an episode lacks of 500."""

    optimizer: Any = optax.adam
    rate: float = 3e-3
    is_tuned: bool = True
    steps: int = _ITERATIONS * _EPOCHS * _MINIBATCHES
    warms_up: bool = False
    decays: bool = False

    def train(self, tx: Any, key: jax.Array) -> tuple[jax.Array, jax.Array, tuple[Any, Any]]:
        """Returns the first and the last loss, and the states of the two optimizers."""
        import rejax
        from rejax.evaluate import evaluate

        ppo = rejax.PPO.create(
            env="CartPole-v1",
            num_envs=16,
            num_steps=64,
            num_epochs=_EPOCHS,
            num_minibatches=_MINIBATCHES,
            agent_kwargs={"activation": "tanh"},
        )

        def loss(run: Any) -> jax.Array:
            scores = evaluate(ppo.make_act(run), key, ppo.env, ppo.env_params, 64, 500)[1]
            return 500 - jnp.mean(scores)

        start = ppo.init_state(key)
        learners = {name: getattr(start, name) for name in ("actor_ts", "critic_ts")}
        start = start.replace(
            **{name: x.replace(tx=tx, opt_state=tx.init(x.params)) for name, x in learners.items()}
        )
        end = jax.lax.fori_loop(0, _ITERATIONS, lambda _, run: ppo.train_iteration(run), start)
        return loss(start), loss(end), (end.actor_ts.opt_state, end.critic_ts.opt_state)
