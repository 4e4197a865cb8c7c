"""The same workloads in Python. It answers names on standard input, as `benchmarks --serve` does.

Each starts from the weights and data that the C++ side has, by drawing them in the same order, so
their losses can be compared.
"""

import functools
import itertools
import json
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor, nn

DISTRIBUTED = ("ddp", "zero")
TUNED = ("tuned", "compile", "reduce_overhead", *DISTRIBUTED)
Run = Callable[[int], Tensor]


@dataclass
class Workload:
    model: nn.Module
    batch: list[Tensor]
    steps: int
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.mse_loss
    lr: float = 1e-3
    sgd: bool = False
    physics: bool = False

    def optimizer(self, fused: bool | None = None) -> torch.optim.Optimizer:
        kind = torch.optim.SGD if self.sgd else torch.optim.Adam
        return kind(self.model.parameters(), lr=self.lr, fused=fused)

    def compute(self, model: Callable[..., Any], batch: list[Tensor]) -> Tensor:
        output = burgers_residual(model, batch[0]) if self.physics else model(*batch[:-1])
        if hasattr(output, "logits"):
            output = output.logits.flatten(0, 1)
        return self.loss(getattr(output, "sample", output), batch[-1])


def kaiming(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def filled_by_name(model: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        nn.init.uniform_(weight, -0.1, 0.1)
    return model


def unet() -> Workload:
    from diffusers import UNet2DModel

    batch = [torch.randn(4, 3, 32, 32), torch.randint(1000, (4,)), torch.randn(4, 3, 32, 32)]
    model = UNet2DModel(
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D"),
    )
    return Workload(filled_by_name(model), batch, 1)


def regression(activation: type[nn.Module], rows: int, widths: list[int], steps: int) -> Workload:
    layers = [
        part for sizes in itertools.pairwise(widths) for part in (activation(), nn.Linear(*sizes))
    ]
    batch = [torch.randn(rows, widths[0]), torch.randn(rows, widths[-1])]
    return Workload(nn.Sequential(*layers[1:]), batch, steps)


def burgers_residual(model: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
    points = given.detach().requires_grad_()

    def slopes_of(values: Tensor) -> Tensor:
        return torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)[0]

    u = model(points)
    slopes = slopes_of(u)
    u_x = slopes[:, :1]
    return slopes[:, 1:] + u * u_x - 0.01 / math.pi * slopes_of(u_x)[:, :1]


def gpt2() -> Workload:
    """distilgpt2's shape, with random weights that all train."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = (torch.arange(4 * 65) * 197 % 50257).view(4, 65)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    batch = [tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()]
    return Workload(model, batch, 1, nn.functional.cross_entropy, 1e-5)


class CausalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.mix = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteTransformer(nn.Module):
    """That of examples/text."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embedding, self.positions = (
            nn.Embedding(256, width),
            nn.Parameter(torch.zeros(96, width)),
        )
        self.layers = nn.Sequential(
            CausalBlock(width), CausalBlock(width), nn.LayerNorm(width), nn.Linear(width, 256)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embedding(tokens) + self.positions).flatten(0, 1)


def export(folder: str, names: list[str]) -> None:
    import torchloop

    for name in names:
        work, options = workload(name), {"return_dict": False} if name == "unet" else {}
        archive = f"{folder}/{name}.pt2"
        if name == "policy":
            torchloop.export(work.model, work.batch[0][:1], archive, dynamic_shapes={})
            torchloop.to_onnx(archive, f"{folder}/{name}.onnx")
        else:
            torchloop.export(work.model.train(), tuple(work.batch[:-1]), archive, kwargs=options)


def workload(name: str) -> Workload:
    torch.manual_seed(0)
    classes = nn.functional.cross_entropy
    if name == "tiny":
        x = torch.randn(32, 2)
        return Workload(
            nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 1)), [x, x.prod(1, True)], 200
        )
    if name == "policy":
        return regression(nn.Tanh, 64, [17, 64, 64, 6], 100)
    if name == "critic":
        return regression(nn.ReLU, 256, [23, 256, 256, 1], 20)
    if name == "pinn":
        return replace(regression(nn.Tanh, 1024, [2, 32, 32, 32, 1], 10), physics=True)
    if name == "text":
        tokens = torch.randint(256, (16, 97))
        batch = [tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()]
        return Workload(filled_by_name(ByteTransformer()), batch, 2, classes)
    if name == "linreg":
        x = torch.rand(1_000_000, 2) * 10 - 5
        y = x @ torch.tensor([[2.0], [-3.0]]) + 10 + 2 * torch.randn(1_000_000, 1)
        plane = nn.Linear(2, 1)
        for weight in plane.parameters():
            nn.init.uniform_(weight)
        return Workload(plane, [x, y], 8, lr=0.01)
    if name == "mlp":
        layers = [
            part
            for sizes in [(784, 1000), (1000, 600), (600, 200)]
            for part in (kaiming(*sizes), nn.ReLU(inplace=True))
        ]
        model = nn.Sequential(*layers, kaiming(200, 10))
        return Workload(
            model, [torch.rand(256, 784), torch.randint(10, (256,))], 4, classes, 0.01, sgd=True
        )
    if name == "cnn":
        layers = [
            part
            for sizes in [(3, 32), (32, 64)]
            for part in (nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        ]
        model = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(4096, 512), nn.ReLU(), nn.Linear(512, 10)
        )
        return Workload(model, [torch.randn(64, 3, 32, 32), torch.randint(10, (64,))], 2, classes)
    return gpt2() if name == "gpt2" else unet()


def loop(compute: Callable[[], Tensor], optimizer: Any, backward: Callable[[Tensor], Any]) -> Run:
    def run(steps: int) -> Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = compute()
            backward(loss)
            optimizer.step()
        return loss

    return run


def lightning_loop(work: Workload, device: str, mark: Callable[[int], None]) -> Run:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: list[Tensor], index: int) -> Tensor:
            mark(index)
            self.last = work.compute(self.model, batch)
            return self.last

        def on_train_epoch_end(self) -> None:
            mark(-1)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer()

    def run(steps: int) -> Tensor:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        module = Module()
        batches = torch.utils.data.DataLoader([work.batch] * steps, batch_size=None)
        lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(module, batches)
        return module.last

    return run


@functools.cache
def prepared(
    name: str, side: str, device: str
) -> tuple[Workload, Callable[[], Tensor], dict[str, Tensor]]:
    """Kept between rounds, so that torch.compile compiles once."""
    work = workload(name)
    work.model.to(device)
    work.batch = [tensor.to(device) for tensor in work.batch]
    if side in TUNED and work.batch[0].dim() == 4:
        work.model.to(memory_format=torch.channels_last)
        work.batch[0] = work.batch[0].to(memory_format=torch.channels_last)
    model = work.model
    if side in DISTRIBUTED:
        torch.distributed.init_process_group("gloo")
        work.batch = [tensor.chunk(2)[torch.distributed.get_rank()] for tensor in work.batch]
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    compute = work.compute
    # All workloads compile one function. Past the limit, 8 by default, it would run eagerly.
    torch._dynamo.config.recompile_limit = 100
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    if side == "compile":
        # Its graphs have no second derivatives, so for those only the tracing is left.
        backend = "eager" if work.physics else "inductor"
        compute = torch.compile(work.compute, dynamic=False, backend=backend)
    if side == "reduce_overhead":
        compute = torch.compile(work.compute, dynamic=False, mode="reduce-overhead")
    start = {key: value.clone() for key, value in work.model.state_dict().items()}
    return work, lambda: compute(model, work.batch), start


def measure(case: str) -> dict[str, float | str]:
    name, side, device = case.split("/")
    if side.startswith("jax"):
        # Otherwise JAX would take any GPU that it finds, and most of its memory.
        os.environ |= {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        from jax_peers import measure_in_jax

        return {"name": case} | measure_in_jax(name, workload, side == "jax_scan", device)
    work, compute, start = prepared(name, side, device)
    work.model.load_state_dict(start)
    steps = work.steps * (10 if device == "cuda" or side in DISTRIBUTED else 1)
    warm_up = max(steps // 4, 1)
    early_result = None
    if device == "cuda":  # after as many steps as bench::warm_up
        early_result = loop(compute, work.optimizer(fused=None), Tensor.backward)(6).item()
    marks = []

    def mark(index: int) -> None:
        if index in (warm_up, -1):
            torch.get_device_module(device).synchronize()
            marks.append(time.perf_counter())

    if side == "lightning":
        loss = lightning_loop(work, device, mark)(warm_up + steps)
    else:
        optimizer, backward = (
            work.optimizer(fused=side in TUNED or None),
            Tensor.backward,
        )
        if side == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            options = {key: optimizer.defaults[key] for key in ("lr", "fused")}
            optimizer = ZeroRedundancyOptimizer(work.model.parameters(), type(optimizer), **options)
        if side == "accelerate":
            from accelerate import Accelerator

            accelerator = Accelerator(cpu=device == "cpu")
            optimizer, backward = accelerator.prepare(optimizer), accelerator.backward
        run = loop(compute, optimizer, backward)
        run(warm_up)
        mark(warm_up)
        loss = run(steps)
        mark(-1)
    if side in DISTRIBUTED:
        loss = loss.detach() / 2
        torch.distributed.all_reduce(loss)
    result = loss.item() if early_result is None else early_result
    return {"name": case, "ms": 1000 * (marks[1] - marks[0]) / steps, "result": result}


def main() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    if sys.argv[1:2] == ["--export"]:
        return export(sys.argv[2], sys.argv[3:])
    if len(sys.argv) == 2:
        answer = measure(sys.argv[1])
        if torch.distributed.get_rank() == 0:
            print(json.dumps(answer), file=answers, flush=True)
        torch.distributed.barrier()
        os._exit(0)  # Gloo's threads sometimes abort the process while Python shuts down.
    versions = {each.name: each.version for each in distributions()}
    peers = versions.keys() & {"torch", "lightning", "accelerate", "jax"}
    print(json.dumps({name: versions[name] for name in sorted(peers)}), file=answers, flush=True)
    for line in sys.stdin:
        if line.strip() != "forget":
            print(json.dumps(measure(line.strip())), file=answers, flush=True)


if __name__ == "__main__":
    main()
