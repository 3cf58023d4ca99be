"""A step of training in JAX."""

import jax
import jax.numpy as jnp
import optax


def mixer():
    keys = jax.random.split(jax.random.key(0), 9)
    sizes = [(1024, 4096), (4096, 1024)] * 4
    weights = [jax.random.normal(key, size) / size[0] ** 0.5 for key, size in zip(keys[1:], sizes, strict=True)]
    inputs, optimizer = jax.random.normal(keys[0], (32, 512, 1024), jnp.bfloat16), optax.adam(1e-5)

    def loss(weights, x):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            y = jax.nn.standardize(x)
            x += jax.nn.softmax(y @ y.mT / 512) @ y + jax.nn.gelu(y @ up.astype(y.dtype)) @ down.astype(y.dtype)
        return jnp.square(x.astype(jnp.float32)).mean()

    @jax.jit
    def update(weights, state, x):
        changes, state = optimizer.update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, changes), state

    both = [weights, optimizer.init(weights)]

    def step():
        both[:] = jax.block_until_ready(update(*both, inputs))

    return step
