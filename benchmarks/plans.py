"""What each flag of scripts/bench times: the sides of each workload."""

import argparse

from measure import (
    JAX,
    PEERS,
    RANKS,
    REDUCE_OVERHEAD,
    STEPS,
)

PARTS = "sgd adam adamw loader accumulator device_guard transfer save_weights load_weights checkpoint".split()
DATA = ["mapped", "stream"]
TRANSFORMERS = ["transformer", "cached_transformer"]
# Inside scan, XLA runs convolutions many times as slowly as it does by call.
CONVOLUTIONAL = ["cnn", "unet"]
GPT2 = ["eager", "tuned", "untuned", "torchloop"]
CONTROL = {"sac": ["plain", "compiled"], "predict": ["plain", "compiled"]}
GROWTH = [
    "samples",
    "samples_by_hand",
    "tensors",
    "tensors_by_hand",
    "updates",
    "fits",
    "operations",
]
LEVERS = ["untuned", "fused", "cache", "channels_last", "torchloop"]


def runs_on(peer: str, name: str) -> bool:
    """torch.compile's graphs have no second derivatives, and the peers would draw other dropout."""
    if name == "classifier":
        return False
    return name not in {"jax_scan": CONVOLUTIONAL, REDUCE_OVERHEAD: ["pinn"]}.get(peer, [])


def plan_for(flags: argparse.Namespace) -> dict[str, list[str]]:
    if flags.ranks:
        return dict.fromkeys(("mlp", "cnn", "unet"), RANKS)
    if flags.fortran:
        return {name: ["cpp", "fortran"] for name in ("call_step", "call_predict")}
    if flags.large:
        return {name: ["kept", "recomputed"] for name in TRANSFORMERS} | {
            "holding": ["plain", "background"]
        }
    if flags.data:
        return {name: ["plain", "torchloop"] for name in DATA}
    if flags.levers:
        return {name: ["plain", *LEVERS] + ["no_autograd"] * (name == "tiny") for name in STEPS}
    if flags.steps is not None:
        return {
            name: ["plain", "torchloop", "compiled", "compiled_levers"]
            + [peer for peer in flags.only or [] if runs_on(peer, name)]
            for name in flags.steps or STEPS
        } | ({} if flags.steps else CONTROL | {"operations": ["once", "tenfold"]})
    if flags.exported:
        return {"unet": ["torchloop", "exported"], "gpt2": GPT2}
    if flags.peers:
        return (
            {
                name: [
                    "plain",
                    "torchloop",
                    "compiled",
                    "compiled_levers",
                    *(peer for peer in PEERS + JAX if runs_on(peer, name)),
                ]
                for name in STEPS
            }
            | CONTROL
            | {"predict": ["plain", "onnxruntime", "compiled"], "gpt2": GPT2}
        )
    plan = {
        name: ["plain", "torchloop"] + ["compiled"] * (name in STEPS)
        for name in STEPS + PARTS + DATA
    }
    for name in STEPS:
        plan[name] = ["untuned"] * (name in ("tiny", "mlp")) + plan[name]
    return (
        plan
        | CONTROL
        | {name: ["once", "tenfold"] for name in GROWTH}
        | {"limit_flops": ["plain", "torchloop"], "limit_memory": ["plain"]}
    )
