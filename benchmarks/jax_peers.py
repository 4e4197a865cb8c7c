"""The workloads of peers.py in JAX with Optax, from the same weights and data."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from torch import nn

Array = Any
Weights = dict[str, Array]


def apply(module: nn.Module, path: str, weights: Weights, x: Array) -> Array:
    """What a PyTorch module computes. Images have their channels last, as XLA prefers."""
    weight, bias = weights.get(path + "weight"), weights.get(path + "bias")
    match module:
        case nn.Sequential():
            for name, child in module.named_children():
                x = apply(child, f"{path}{name}.", weights, x)
            return x
        case nn.Linear():
            return x @ weight + bias
        case nn.Conv2d():
            padding = [(side, side) for side in module.padding]
            layouts = ("NHWC", "HWIO", "NHWC")
            return (
                jax.lax.conv_general_dilated(
                    x, weight, module.stride, padding, dimension_numbers=layouts
                )
                + bias
            )
        case nn.GroupNorm():
            groups = x.reshape(len(x), -1, module.num_groups, x.shape[-1] // module.num_groups)
            return (
                jax.nn.standardize(groups, (1, 3), epsilon=module.eps).reshape(x.shape) * weight
                + bias
            )
        case nn.MaxPool2d():
            return jax.lax.reduce_window(
                x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
            )
        case nn.LayerNorm():
            return jax.nn.standardize(x, epsilon=module.eps) * weight + bias
        case nn.GELU():
            return jax.nn.gelu(x, approximate=False)
        case _ if hasattr(module, "qkv"):

            def run(name: str, x: Array) -> Array:
                return apply(getattr(module, name), f"{path}{name}.", weights, x)

            heads = run("qkv", run("norm", x)).reshape(*x.shape[:2], 3, 4, -1)
            attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
            x += run("mix", attended.reshape(x.shape))
            return x + run("mlp", x)
        case _ if hasattr(module, "positions"):
            x = weights["embedding.weight"].T[x] + weights["positions"].T
            return apply(module.layers, "layers.", weights, x).reshape(-1, 256)
        case nn.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh}[type(module)](x)


def unet(model: Any, weights: Weights, x: Array, timesteps: Array) -> Array:
    """diffusers' UNet2DModel, in the configuration that peers.py has."""
    paths = {module: path + "." for path, module in model.named_modules()}

    def run(module: nn.Module, x: Array) -> Array:
        return apply(module, paths[module], weights, x)

    def resnet(block: Any, x: Array) -> Array:
        h = run(block.conv1, jax.nn.silu(run(block.norm1, x)))
        h += run(block.time_emb_proj, jax.nn.silu(times))[:, None, None]
        h = run(block.conv2, jax.nn.silu(run(block.norm2, h)))
        return h + (run(block.conv_shortcut, x) if block.conv_shortcut else x)

    def attention(block: Any, x: Array) -> Array:
        h = run(block.group_norm, x)
        parts = (run(to, h) for to in (block.to_q, block.to_k, block.to_v))
        heads = (
            part.reshape(len(x), -1, block.heads, x.shape[-1] // block.heads) for part in parts
        )
        return x + run(block.to_out[0], jax.nn.dot_product_attention(*heads).reshape(x.shape))

    def layer(block: Any, number: int, x: Array) -> Array:
        x = resnet(block.resnets[number], x)
        attentions = getattr(block, "attentions", [])
        return attention(attentions[number], x) if number < len(attentions) else x

    half = model.time_proj.num_channels // 2
    angles = timesteps[:, None] * jnp.exp(-math.log(10000) * jnp.arange(half) / half)
    times = run(
        model.time_embedding.linear_1, jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], 1)
    )
    times = run(model.time_embedding.linear_2, jax.nn.silu(times))
    skips = [run(model.conv_in, x)]
    for block in model.down_blocks:
        skips.append(layer(block, 0, skips[-1]))
        skips += [run(down.conv, skips[-1]) for down in block.downsamplers or []]
    x = layer(model.mid_block, 1, layer(model.mid_block, 0, skips[-1]))
    for block in model.up_blocks:
        for number in range(len(block.resnets)):
            x = layer(block, number, jnp.concatenate([x, skips.pop()], -1))
        for up in block.upsamplers or []:
            x = run(up.conv, x.repeat(2, 1).repeat(2, 2))
    return run(model.conv_out, jax.nn.silu(run(model.conv_norm_out, x)))


def burgers_residual(net: Callable[[Array], Array], points: Array) -> Array:
    slopes_of = jax.grad(lambda at: net(at).sum())
    slopes, bends = slopes_of(points), jax.grad(lambda at: slopes_of(at)[:, 0].sum())(points)
    return slopes[:, 1:] + net(points) * slopes[:, :1] - 0.01 / math.pi * bends[:, :1]


def loss_of(work: Any, weights: Weights, batch: list[Array]) -> Array:
    net = functools.partial(apply, work.model, "", weights)
    if len(batch) == 3:
        output = unet(work.model, weights, *batch[:2])
    else:
        output = burgers_residual(net, batch[0]) if work.physics else net(batch[0])
    if jnp.issubdtype(batch[-1].dtype, jnp.integer):
        return optax.softmax_cross_entropy_with_integer_labels(output, batch[-1]).mean()
    return jnp.square(output - batch[-1]).mean()


@functools.cache
def prepared(name: str, workload: Callable[[str], Any]) -> tuple[Any, ...]:
    """Kept between rounds, so that JAX compiles once."""
    work = workload(name)
    optimizer = optax.sgd(work.lr) if work.sgd else optax.adam(work.lr)
    orders = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    weights = {
        key: value.permute(orders[value.dim()]).numpy()
        for key, value in work.model.state_dict().items()
    }
    batch = [jnp.array((x.movedim(1, -1) if x.dim() == 4 else x).numpy()) for x in work.batch]

    def step(state: Any, batch: list[Array]) -> tuple[Any, Array]:
        loss, gradients = jax.value_and_grad(functools.partial(loss_of, work))(state[0], batch)
        changes, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), moments), loss

    def scan(state: Any, batch: list[Array], steps: int) -> tuple[Any, Array]:
        state, losses = jax.lax.scan(lambda state, _: step(state, batch), state, length=steps)
        return state, losses[-1]

    def start() -> Any:
        own = jax.tree.map(jnp.array, weights)
        return own, optimizer.init(own)

    return (
        work.steps,
        start,
        batch,
        jax.jit(step, donate_argnums=0),
        jax.jit(scan, donate_argnums=0, static_argnums=2),
    )


def measure_in_jax(
    name: str, workload: Callable[[str], Any], in_scan: bool, device: str
) -> dict[str, float]:
    steps, start, batch, step, scan = prepared(name, workload)
    steps *= 10 if device == "cuda" else 1

    def run(state: Any, count: int) -> Any:
        for _ in range(1 if in_scan else count):
            state, loss = scan(state, batch, count) if in_scan else step(state, batch)
        return jax.block_until_ready((state, loss))

    if in_scan:
        scan.lower(start(), batch, steps).compile()  # for this length; JAX keeps the result
    state, _ = run(start(), max(steps // 4, 1))
    before = time.perf_counter()
    _, loss = run(state, steps)
    seconds = time.perf_counter() - before
    if device == "cuda":  # after as many steps as bench::warm_up
        _, loss = run(start(), 6)
    return {"ms": 1000 * seconds / steps, "result": float(loss)}
