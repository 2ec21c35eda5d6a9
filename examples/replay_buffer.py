"""Q-learning from a replay buffer. Acting, storing and learning are one compiled loop.

The agent walks at random on a grid, and is rewarded when it reaches the far corner. The buffer
starts empty and later wraps round. `Uniform` draws only from the rows that have been filled.
"""

import jax
import jax.numpy as jnp

import jaxbatch as jb

WIDTH = 6
GOAL = WIDTH**2 - 1
MOVES = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
CAPACITY = 5000
STEPS = 20_000
DISCOUNT = 0.9


def move(state, action):
    place = jnp.array([state // WIDTH, state % WIDTH])
    row, column = jnp.clip(place + MOVES[action], 0, WIDTH - 1)
    return row * WIDTH + column


def learn(values, batch):
    later = DISCOUNT * values[batch["next"]].max(-1)
    target = jnp.where(batch["next"] == GOAL, 1.0, later)

    def loss(values):
        return ((values[batch["state"], batch["action"]] - target) ** 2).mean()

    return values - 4 * jax.grad(loss)(values)


@jax.jit
def train(key):
    acting_key, sampling_key = jax.random.split(key)

    def one_step(carry, step):
        values, buffer, state = carry
        action = jax.random.randint(jax.random.fold_in(acting_key, step), (), 0, len(MOVES))
        transition = {"state": state, "action": action, "next": move(state, action)}
        buffer = jax.tree.map(lambda rows, x: rows.at[step % CAPACITY].set(x), buffer, transition)

        # The count is traced, so it is clamped to the capacity once the buffer is full.
        sampler = jb.Uniform(buffer, 64, filled=step + 1)
        values = learn(values, jb.batch_at(sampling_key, buffer, sampler, step))

        state = jnp.where(transition["next"] == GOAL, 0, transition["next"])
        return (values, buffer, state), None

    values = jnp.zeros((WIDTH**2, len(MOVES)))
    buffer = {name: jnp.zeros(CAPACITY, int) for name in ("state", "action", "next")}
    (values, _, _), _ = jax.lax.scan(one_step, (values, buffer, 0), jnp.arange(STEPS))
    return values


def main():
    values = train(jax.random.key(0))
    state = 0
    moves = 0
    while state != GOAL and moves < 100:
        state = move(state, values[state].argmax())
        moves += 1
    print(f"moves: {moves} to the goal, whose distance is {2 * (WIDTH - 1)}")
    print(f"value: {values[0].max():.4f} at the start")


if __name__ == "__main__":
    main()
