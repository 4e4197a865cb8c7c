"""Models to and from torchloop, the C++ training library. This one file needs only PyTorch.

torchloop.export(model, (x,), "model.pt2")          # for tl::Exported to train
python -m torchloop onnx trained.pt2 trained.onnx   # what tl::save_model wrote, as ONNX
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import os
import pickle
import random
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["ExportError", "export", "to_onnx"]

_Path = str | os.PathLike[str]
_Tensors = dict[str, Tensor]


class ExportError(RuntimeError):
    """The file would not do what the model does. Nothing has been written."""


def export(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    path: _Path,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> None:
    """Writes a model's graphs for training and evaluation, once they have matched the model.

    `args` and `kwargs` are an example input. The batch size, which is dimension 0, varies. For
    other sizes give `dynamic_shapes` as to `torch.export.export`; with `{}` none varies.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"torchloop.export takes a torch.nn.Module, got {type(model).__name__}")
    with _staged(path) as staged, _plain_autograd(), _random_state_kept():
        example = _Example((args,) if isinstance(args, Tensor) else tuple(args), kwargs or {})
        shapes = example.varying_batch() if dynamic_shapes is None else dynamic_shapes or None
        allows_two = any(getattr(dim, "min", 0) == 2 for dim in pytree.tree_leaves(shapes))
        programs, record = {}, {"format": 1, "torch": str(torch.__version__)}
        checks: dict[str, Any] = {}
        with (
            tempfile.TemporaryDirectory(dir=staged.parent) as spare,
            _ModelState(model, Path(spare)) as state,
        ):
            resting = [n for n, m in _modules(model) if model.training and not m.training]
            for mode in ("training", "eval"):
                state.set_modes(mode == "training", resting)
                in_eval_mode = [name for name, module in _modules(model) if not module.training]
                program = programs[mode] = _trace(state, example, shapes, mode)
                check = _Check(state, program, example, mode)
                if dynamic_shapes is None and example.rows and not check.sizes.of_batch:
                    raise ExportError(
                        f"in {mode} mode the model fixes the batch size at {example.rows}, as a "
                        f"loop over the rows or int(x.shape[0]) does. {_ABOUT_SIZES}"
                    )
                checks[mode] = check.run(allows_two) | {"in_eval_mode": in_eval_mode}
        _write(programs, record | checks, staged)


_ABOUT_SIZES = (
    "Compute with sizes as integers, and do not branch on them; or limit them with dynamic_shapes, "
    'as by Dim("batch", min=2), or by {} for the example\'s sizes alone'
)


@contextlib.contextmanager
def _staged(path: _Path) -> Iterator[Path]:
    """Where to write a file, and any that go with it. They move to their place on success."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder")
    parent = next(folder for folder in target.parents if folder.exists())
    with tempfile.TemporaryDirectory(".partial", target.name + ".", parent) as folder:
        yield Path(folder, target.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == target.name):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
            file.replace(target.with_name(file.name))


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _host_random_state() -> tuple[Any, Any]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and numpy.random.get_state()


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    of_python, of_numpy = _host_random_state()
    try:
        with torch.random.fork_rng(_accelerators()):
            yield
    finally:
        random.setstate(of_python)
        if of_numpy:
            sys.modules["numpy"].random.set_state(of_numpy)


def _accelerators() -> range:
    in_use = torch.cuda.is_initialized()
    return range(torch.cuda.device_count() if in_use else 0)


def _seed(seed: int) -> None:
    """Unlike `torch.manual_seed`, it leaves no seed waiting for a GPU that starts later."""
    torch.default_generator.manual_seed(seed)
    for index in _accelerators():
        torch.cuda.default_generators[index].manual_seed(seed)


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return list(model.named_modules(remove_duplicate=False))


def _attributes(model: nn.Module) -> dict[str, Any]:
    """Parameters, buffers and plain attributes, by their paths."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in _modules(model)
        for name, value in (vars(module) | module._parameters | module._buffers).items()
    }


def _tensors(model: nn.Module) -> _Tensors:
    return {name: value for name, value in _attributes(model).items() if isinstance(value, Tensor)}


def _resized(tensor: Tensor, shape: list[int]) -> Tensor:
    """Cut short, or repeated."""
    for dimension, size in enumerate(shape):
        if size != tensor.shape[dimension]:
            picked = torch.arange(size, device=tensor.device) % tensor.shape[dimension]
            tensor = tensor.index_select(dimension, picked)
    return tensor


class _Example:
    """The arguments of a call, as a flat list."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        leaves, self.tree = pytree.tree_flatten((args, dict(kwargs)))
        # Copies, since the export takes one tensor that is given twice for one input.
        self.leaves = [
            leaf.detach().clone(memory_format=torch.contiguous_format)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]
        self.rows = next((len(x) for x in self.leaves if isinstance(x, Tensor) and x.dim()), None)
        if self.rows == 0:
            raise ExportError("the example has no rows. Give it one or more")

    def varying_batch(self) -> torch.export.ShapesCollection:
        """Lets dimension 0 vary. The export would fix a size of 1, so one row becomes two."""
        shapes = torch.export.ShapesCollection()
        for i, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == self.rows:
                self.leaves[i] = _resized(leaf, [max(len(leaf), 2)])
                shapes[self.leaves[i]] = {0: Dim.AUTO}
        self.rows = self.rows and max(self.rows, 2)
        return shapes

    def arguments(self, leaves: list[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self.tree)


class _Copy:
    """A tensor's values. Large ones wait on disk, so that the model is not in memory twice."""

    def __init__(self, tensor: Tensor, folder: Path) -> None:
        self.file = folder / str(id(tensor)) if self._is_large(tensor) else None
        self.kept = self._checksum(tensor) if self.file else tensor.detach().clone()
        if self.file:
            torch.save(tensor.detach(), self.file)

    @staticmethod
    def _is_large(x: Tensor) -> bool:
        is_plain = type(x.data) is Tensor and x.layout == torch.strided and not x.is_meta
        return is_plain and x.is_contiguous() and x.numel() > 2**18 and x.nbytes % 4 == 0

    @staticmethod
    def _checksum(tensor: Tensor) -> Tensor:
        return _folded(tensor.detach().flatten().view(torch.int32))

    def equals(self, tensor: Tensor) -> bool:
        if self.file:
            return self._is_large(tensor) and torch.equal(self._checksum(tensor), self.kept)
        return _same(tensor, self.kept)

    def read(self) -> Any:
        return torch.load(self.file) if self.file else self.kept


class _ModelState:
    """Puts back whatever a forward pass or an export does to a model."""

    def __init__(self, model: nn.Module, folder: Path) -> None:
        if any(nn.parameter.is_lazy(tensor) for tensor in _tensors(model).values()):
            raise ExportError("the model has lazy modules with no weights yet. Call it once first")
        self.model = model
        self.modes = [(module, module.training) for module in model.modules()]
        dicts = [vars(module) for module in model.modules()]
        inner = [x for one in dicts for x in one.values() if isinstance(x, dict | list | set)]
        self.containers = [
            (container, dict(container) if isinstance(container, dict) else list(container))
            for container in dicts + inner
        ]
        unique = {id(tensor): tensor for tensor in _tensors(model).values()}
        self.tensors = {key: (x, x.data, _Copy(x, folder)) for key, x in unique.items()}
        self.leaves = {key for key, tensor in unique.items() if tensor.is_leaf}

    def __enter__(self) -> "_ModelState":
        return self

    def __exit__(self, *_: object) -> None:
        self.set_modes(self.modes[0][1], [])  # for a `train` that does more than set the flags
        self.restore()
        for module, training in self.modes:
            module.training = training

    def set_modes(self, training: bool, resting: list[str]) -> None:
        self.model.train(training)
        for name in resting:
            self.model.get_submodule(name).training = False
        self.restore()

    def restore(self) -> None:
        """All but the modes."""
        modes = [module.training for module, _ in self.modes]
        for container, saved in self.containers:
            if _identities(container) != _identities(saved):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(saved)
        for (module, _), training in zip(self.modes, modes, strict=True):
            module.training = training
        for tensor, memory, values in self.tensors.values():
            if id(tensor) in self.leaves and not tensor.is_leaf:
                tensor.detach_()
            tensor.data = memory
            if not values.equals(memory):
                memory.copy_(values.read())


def _identities(container: Any) -> list[int]:
    return [id(x) for x in (container.values() if isinstance(container, dict) else container)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.layout != torch.strided or bool(
        a.is_meta or (a.dtype == b.dtype and torch.equal(a, b))
    )


@contextlib.contextmanager
def _assignments_as_copies(model: nn.Module) -> Iterator[None]:
    """The export ends with a copy for `self.buffer = value` in the model, but not in a submodule."""
    buffers: list[tuple[Any, str, Tensor]] = []

    def note(*_: object) -> None:
        tables = [module._buffers for module in model.modules() if module is not model]
        buffers[:] = [(t, name, x) for t in tables for name, x in t.items() if x is not None]

    def copy(*_: object) -> None:
        assigned = [(t, name, old) for t, name, old in buffers if t[name] is not old]
        values = [table[name].detach() for table, name, _ in assigned]
        for (table, name, old), value in zip(assigned, values, strict=True):
            old.copy_(value)
            table[name] = old

    with model.register_forward_pre_hook(note), model.register_forward_hook(copy):
        yield


def _trace(state: _ModelState, example: _Example, shapes: Any, mode: str) -> ExportedProgram:
    args, kwargs = example.arguments(example.leaves)
    try:
        with _assignments_as_copies(state.model):
            program = torch.export.export(state.model, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        raise ExportError(f"torch.export fails on the model in {mode} mode: {error}") from error
    finally:
        state.restore()
    stored = {**program.state_dict, **program.constants}
    for name, tensor in stored.items():
        if not isinstance(tensor, Tensor) or type(tensor.data) is not Tensor or tensor.is_meta:
            raise ExportError(f"{name} is no plain tensor with values. Export plain tensors")
        if tensor.layout != torch.strided:
            raise ExportError(f"{name} is sparse. Export it as a dense tensor")
    return program


class _Sizes:
    """The shapes of a program's inputs, as formulas in the sizes that vary."""

    def __init__(self, program: ExportedProgram) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, program.graph_signature.input_specs, strict=True)
        self.inputs = [n.meta.get("val") for n, spec in specs if spec.kind == InputKind.USER_INPUT]
        self.ranges = program.range_constraints
        self.example: dict[Any, int] = {}
        self.guards: list[Any] = []
        groups: dict[tuple[int, int], list[Any]] = {}
        for value in self.inputs:
            for dimension, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                for symbol in self._symbols(size) - self.example.keys():
                    world = size.node.shape_env
                    known = getattr(world, "backed_var_to_val", None) or world.var_to_val
                    self.example[symbol] = int(known[symbol])
                    self.guards = [world.replace(guard.expr) for guard in world.guards]
                    groups.setdefault((dimension, self.example[symbol]), []).append(symbol)
        # Sizes that are equal in the example, and in the same dimension, vary together.
        self.groups = [groups[key] for key in sorted(groups)]
        self.of_batch = self.groups[0] if groups and min(groups)[0] == 0 else []

    @staticmethod
    def _symbols(size: Any) -> set[Any]:
        return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()

    def shapes(self, sizes: dict[Any, int]) -> list[list[int]]:
        return [
            [int(n.node.expr.subs(sizes) if isinstance(n, torch.SymInt) else n) for n in x.shape]
            if isinstance(x, Tensor)
            else []
            for x in self.inputs
        ]

    def _in_range(self, group: list[Any], size: int) -> bool:
        limits = [self.ranges[symbol] for symbol in group if symbol in self.ranges]
        return all(limit.lower <= max(size, 2) <= limit.upper for limit in limits)

    def _choices(self, group: list[Any]) -> list[int]:
        """The batch's are not held to the graph's conditions, since it is to vary freely."""
        size = self.example[group[0]]
        near = [size + 1, size - 1] if group is self.of_batch else [size // 2, size - 1, size + 1]
        further = [size + sign * 2**power for power in range(1, 7) for sign in (-1, 1)]
        return [
            other
            for other in dict.fromkeys([*near, 2 * size, *further])
            if other > 1
            and self._in_range(group, other)
            and (group is self.of_batch or self._holds(self.example | dict.fromkeys(group, other)))
        ]

    def _holds(self, sizes: dict[Any, int]) -> bool:
        return all(guard.subs(sizes) != False for guard in self.guards)  # noqa: E712

    def others(self) -> Iterator[dict[Any, int]]:
        """Sizes to try in turn, until the model takes one."""
        choices = [self._choices(group)[:3] + [self.example[group[0]]] for group in self.groups]
        for sizes in itertools.islice(itertools.product(*choices), 16):
            pairs = zip(self.groups, sizes, strict=True)
            chosen = {symbol: size for group, size in pairs for symbol in group}
            if chosen != self.example:
                yield chosen

    def ones(self) -> list[list[Any]]:
        """The groups that may have the size 1, which the export takes for granted."""
        return [group for group in self.groups if self._in_range(group, 1)]


@dataclass
class _Outcome:
    """What one call did."""

    outputs: _Tensors = field(default_factory=dict)
    gradients: _Tensors = field(default_factory=dict)
    changed: _Tensors = field(default_factory=dict)
    # The autograd.Functions in its backward pass.
    functions: set[str] = field(default_factory=set)


def _folded(tensor: Tensor) -> Tensor:
    """Adds a large tensor up into a short one, so that outputs and gradients are never all held."""
    flat = tensor.detach().to_dense().flatten()
    width = 4093  # a prime, so that no row or column of a weight falls on one place
    whole = len(flat) // width * width
    if whole == 0:
        return flat.clone()
    wide = flat.dtype if flat.itemsize >= 4 else torch.float32
    return torch.cat([flat[:whole].view(-1, width).sum(0, dtype=wide), flat[whole:]])


def _observe(
    forward: Callable[[list[Any]], Any], leaves: list[Any], weights: _Tensors, scale: float
) -> _Outcome:
    """One call, and its backward pass from random numbers of that `scale`, unless it is 0."""
    sources = {f"the gradient of {name}": x for name, x in weights.items() if x.requires_grad}
    inputs = list(leaves)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if leaf.is_floating_point() or leaf.is_complex():
                leaf = sources[f"the gradient of input {i}"] = leaf.detach().requires_grad_()
            inputs[i] = leaf.clone()
    results = pytree.tree_leaves(forward(inputs))
    outputs = [torch.as_tensor(y) for y in results if isinstance(y, Tensor | int | float)]
    outcome = _Outcome(
        {f"output {i} of shape {list(y.shape)}": _folded(y) for i, y in enumerate(outputs)}
    )
    for i, x in enumerate(inputs):
        if isinstance(x, Tensor) and not _same(x, leaves[i]):
            outcome.outputs[f"input {i} after the call"] = x.detach()
    roots = [y for y in outputs if y.requires_grad]
    if not (scale and roots and sources):
        return outcome
    outcome.functions = _functions_behind(roots)

    def keep(name: str) -> Callable[[Tensor | None], Tensor | None]:
        def hook(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            outcome.gradients[name] = _folded(gradient)
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

        return hook

    unique = {id(source): (name, source) for name, source in reversed(sources.items())}.values()
    with contextlib.ExitStack() as hooks:
        for name, source in unique:
            hooks.enter_context(source.register_hook(keep(name)))
        _seed(0)
        seeds = [y.new_empty(y.shape).uniform_(-scale, scale) for y in roots]
        torch.autograd.grad(roots, [source for _, source in unique], seeds, allow_unused=True)
    return outcome


def _functions_behind(roots: list[Tensor]) -> set[str]:
    nodes: list[Any] = [root.grad_fn for root in roots]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
    names = {node._forward_cls.__name__ for node in seen if hasattr(node, "_forward_cls")}
    return names - {"BackwardHookFunction"}


class _Graph(torch.fx.Interpreter):
    """Runs a program as tl::Exported does, on tensors of its own that have no hooks."""

    def __init__(self, program: ExportedProgram, model: nn.Module) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self.signature = program.graph_signature
        stored = {**program.state_dict, **program.constants, **_tensors(model)}
        own: dict[int, Tensor] = {}
        self.stored: _Tensors = {}
        self.names = {}
        for spec in self.signature.input_specs:
            if spec.target is not None:
                tensor = stored[spec.target]
                trains = spec.kind == InputKind.PARAMETER and tensor.requires_grad
                alias = own.setdefault(id(tensor), tensor.data.requires_grad_(trains))
                self.stored[spec.target] = alias
                self.names[spec.arg.name] = spec.target
        # The export turns `self.buffer = value` into a copy at the end.
        self.assignments = set(
            itertools.takewhile(
                lambda node: (
                    node.target is torch.ops.aten.copy_.default
                    and not node.users
                    and node.args[0].name in self.names
                ),
                list(reversed(program.graph.nodes))[1:],
            )
        )
        self.assigned: list[tuple[Tensor, Tensor]] = []

    def run_node(self, n: torch.fx.Node) -> Any:
        if n not in self.assignments:
            return super().run_node(n)
        (tensor, value, *_), _ = self.fetch_args_kwargs_from_env(n)
        self.assigned.append((tensor, value.detach().clone()))
        return tensor

    def forward(self, leaves: list[Any]) -> list[Any]:
        given = iter(leaves)
        inputs = [
            next(given) if spec.target is None else self.stored[spec.target]
            for spec in self.signature.input_specs
        ]
        pairs = zip(self.run(*inputs), self.signature.output_specs, strict=True)
        return [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def assign(self) -> None:
        while self.assigned:
            tensor, value = self.assigned.pop()
            tensor.detach().copy_(value)


class _OrderlessDraws(TorchDispatchMode):
    """Dropout keeps all and still scales, and other draws do not depend on those before them.

    An export may change the order or the layout of a model's draws, which does no harm.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func is aten.bernoulli_.float:
            return args[0].fill_(1)
        if func is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if _may_draw(func):
            _seed(0)
        return func(*args, **kwargs or {})


class _FlagReaders(TorchFunctionMode):
    """Notes the parameters whose `requires_grad` the model reads, and so may branch on."""

    def __init__(self) -> None:
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == vars(torch._C.TensorBase)["requires_grad"].__get__ and isinstance(
            args[0], nn.Parameter
        ):
            self.read.add(id(args[0]))
        return func(*args, **kwargs or {})


@dataclass
class _Call:
    sizes: dict[Any, int]
    when: str
    # Of the backward pass. With 0 there is none.
    scale: float = 1
    # The sizes that are 1 in it.
    ones: list[Any] = field(default_factory=list)
    # Whether the model was put back before it.
    afresh: bool = False


# Large enough to show a hook that clips it.
_LARGE_GRADIENT = 1000
# The calls that were made, and the first one that differed with a message.
_Comparison = tuple[list[_Call], tuple[_Call, str] | None]


class _Check:
    """Makes the same calls of a model and of its graph, in one mode."""

    def __init__(
        self, state: _ModelState, program: ExportedProgram, example: _Example, mode: str
    ) -> None:
        self.state, self.model, self.program = state, state.model, program
        self.example, self.mode, self.sizes = example, mode, _Sizes(program)
        self.flags = _FlagReaders()

    def run(self, allows_two: bool) -> dict[str, Any]:
        """Returns the archive's record. With `allows_two`, a size that is wrong at 1 starts at 2."""
        not_one: list[Any] = []
        while True:
            calls, found = self._compare(list(self._calls(not_one)))
            if not found:
                return {
                    "shapes": [self.sizes.shapes(call.sizes) for call in calls],
                    "not_one": [str(symbol) for symbol in not_one],
                    "requires_grad": self._fixed_flags(),
                }
            call, message = found
            if not (allows_two and call.ones):
                raise ExportError(f"in {self.mode} mode, {call.when}, {message}")
            not_one += call.ones

    def _fixed_flags(self) -> dict[str, bool]:
        """The parameters that the graph is right for only while they train, or only while frozen."""
        frozen = self._must_stay_frozen()
        return {
            name: weight.requires_grad
            for name, weight in self.model.named_parameters(remove_duplicate=False)
            if name in frozen or id(weight) in self.flags.read
        }

    def _must_stay_frozen(self) -> list[str]:
        """The frozen parameters, unless the graph is right for a program that unfreezes them."""
        frozen = {
            name: x
            for name, x in self.model.named_parameters(remove_duplicate=False)
            if not x.requires_grad and (x.is_floating_point() or x.is_complex())
        }
        if not frozen:
            return []
        with contextlib.ExitStack() as stack, contextlib.suppress(RuntimeError):
            for weight in frozen.values():
                stack.callback(weight.requires_grad_, False)
                weight.requires_grad_()
            stack.callback(self.state.restore)
            if not self._compare([[_Call(self.sizes.example, "unfrozen", _LARGE_GRADIENT)]])[1]:
                return []
        return list(frozen)

    def _start(self) -> None:
        """Puts the model back, and moves each weight that is all one number, as training will.

        A head or a gate that starts at 0 would hide the gradients of all that lies before it.
        """
        self.state.restore()
        generator = torch.Generator().manual_seed(0)
        for weight in self.model.parameters():
            if weight.requires_grad and weight.numel():
                some = weight.detach().flatten()[:: weight.numel() // 64 + 1]
                if (some == some[0]).all():
                    inputs = weight.shape[1:].numel()
                    moves = torch.rand(weight.shape, generator=generator, device="cpu") + 0.5
                    weight.data.add_(moves.to(weight), alpha=0.1 / inputs**0.5)

    def _operators(self) -> Iterator[Any]:
        for module in self.program.graph_module.modules():
            yield from (node.target for node in module.graph.nodes)

    def _leaves(self, call: _Call) -> list[Any]:
        pairs = zip(self.example.leaves, self.sizes.shapes(call.sizes), strict=True)
        return [_resized(x, shape) if isinstance(x, Tensor) else x for x, shape in pairs]

    def _changed(self, now: _Tensors, before: _Tensors) -> _Tensors:
        return {
            name: _folded(now[name])
            for name, tensor in before.items()
            if name in now and not self.state.tensors[id(tensor)][2].equals(now[name])
        }

    def _calls(self, not_one: list[Any]) -> Iterator[list[_Call]]:
        """Of each list, the first call that the model takes is made."""
        example = self.sizes.example
        yield [_Call(example, "on the example")]
        yield [_Call(example, "on the second call", _LARGE_GRADIENT)]

        def at(sizes: dict[Any, int]) -> str:
            return f"at the size {[x for x in self.sizes.shapes(sizes) if x]}"

        yield [_Call(sizes, at(sizes)) for sizes in self.sizes.others()]
        for group in self.sizes.ones():
            sizes, is_batch = example | dict.fromkeys(group, 1), group is self.sizes.of_batch
            if group[0] not in not_one:
                when = "at a batch size of one row" if is_batch else at(sizes)
                yield [_Call(sizes, when, float(is_batch), group)]

    def _compare(self, plan: list[list[_Call]]) -> _Comparison:
        calls, found = self._compare_under(contextlib.nullcontext, plan)
        if found and any(map(_may_draw, self._operators())):
            return self._compare_under(_OrderlessDraws, plan)
        return calls, found

    def _compare_under(self, draws: Callable[[], Any], plan: list[list[_Call]]) -> _Comparison:
        before = _tensors(self.model)
        calls: list[_Call] = []
        # Each side runs from the same state. They share its memory, so one runs after the other.
        with draws():
            self._start()
            expected = list(self._model_outcomes(plan, before))
            self._start()
            graph = _Graph(self.program, self.model)
            _refuse_shared_memory(graph.stored, {n for _, one in expected for n in one.changed})
            try:
                for call, wanted in expected:
                    if call.afresh:
                        self._start()
                    _seed(len(calls))
                    calls.append(call)
                    try:
                        got = _observe(graph.forward, self._leaves(call), graph.stored, call.scale)
                        graph.assign()
                    except Exception as error:
                        return calls, (call, f"the graph fails: {error}. {self._advice(call)}")
                    got.changed = self._changed(graph.stored, before)
                    if message := self._difference(call, wanted, got, graph.stored):
                        return calls, (call, message)
            finally:
                self.state.restore()
        return calls, None

    def _model_outcomes(
        self, plan: list[list[_Call]], before: _Tensors
    ) -> Iterator[tuple[_Call, _Outcome]]:
        def forward(leaves: list[Any]) -> Any:
            args, kwargs = self.example.arguments(leaves)
            with self.flags:
                return self.model(*args, **kwargs)

        made: list[_Call] = []
        afresh = False
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        for choices in plan:
            for call in choices:
                _seed(len(made))
                values, drawn = _attributes(self.model), pickle.dumps(_host_random_state())
                try:
                    outcome = _observe(forward, self._leaves(call), weights, call.scale)
                except Exception as error:
                    if len(made) < 2:
                        raise ExportError(
                            f"in {self.mode} mode, {call.when}, the model itself fails: {error}"
                        ) from error
                    self._start()  # it may have changed a buffer before it failed
                    afresh = True
                    continue
                if len(made) == 1:
                    _refuse_python_state(values, _attributes(self.model), drawn)
                outcome.changed = self._changed(_tensors(self.model), before)
                call.afresh, afresh = afresh, False
                made.append(call)
                yield call, outcome
                break

    def _advice(self, call: _Call) -> str:
        if call.sizes != self.sizes.example:
            failed = [str(guard) for guard in self.sizes.guards if not guard.subs(call.sizes)]
            held = f"The graph holds only where {failed[0]}. " if failed else ""
            return held + _ABOUT_SIZES
        return "Keep what changes in a buffer, and change it in place, as by copy_"

    def _difference(self, call: _Call, wanted: _Outcome, got: _Outcome, stored: _Tensors) -> str:
        # A tensor that the graph does not know of, such as one kept for logging, does no harm.
        changed = {name: x for name, x in wanted.changed.items() if name in stored}
        unknown = sorted(wanted.changed.keys() - changed.keys())
        if name := _first_unlike(wanted.outputs, got.outputs):
            kept = f"The model keeps {', '.join(unknown)} between calls. " if unknown else ""
            return f"{name} of the graph is not the model's. {kept}{self._advice(call)}"
        if name := _first_unlike(changed, got.changed):
            return (
                f"the graph does not change the buffer or weight {name} as the model does, as "
                f"happens where it is assigned through .data. {self._advice(call)}"
            )
        if name := _first_unlike(wanted.gradients, got.gradients, are_gradients=True):
            causes = [f"the autograd.Function {name}" for name in sorted(wanted.functions)]
            causes += _backward_hooks(self.model)
            if not causes and call.sizes != self.sizes.example:
                return f"{name} is not the model's. {self._advice(call)}"
            cause = " and ".join(causes) or "a hook that forward registers on a tensor"
            return (
                f"{name} is not the model's. An export keeps only the forward pass, and so loses "
                f"{cause}. Write its effect with detach: x + (x.round() - x).detach() rounds with a "
                "gradient of 1, and 2 * x.detach() - x reverses the gradient"
            )
        return ""


def _may_draw(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _first_unlike(wanted: _Tensors, got: _Tensors, are_gradients: bool = False) -> str:
    """The name of a tensor that differs by more than rounding."""

    def size(tensor: Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.abs().nan_to_num(0, 0, 0).double()))

    # A gradient that is 0 in theory is all rounding, so it is measured against the others.
    largest = max(map(size, wanted.values()), default=0) if are_gradients else 0
    for name in [*wanted, *(name for name in got if name not in wanted)]:
        a, b = wanted.get(name), got.get(name)
        if a is None or b is None:
            if not are_gradients or size(wanted[name] if b is None else b) > 0:
                return name
        elif a.shape != b.shape or a.dtype != b.dtype:
            return name
        elif not torch.equal(a, b):
            if not (a.is_floating_point() or a.is_complex()):
                return name
            rounding = torch.finfo(a.dtype).eps
            allowed = (
                rounding**0.5 * size(a) * (4 if are_gradients else 0.5) + 8 * rounding * largest
            )
            if size(a - b) > allowed or not torch.equal(a.isfinite(), b.isfinite()):
                return name
    return ""


def _backward_hooks(model: nn.Module) -> list[str]:
    owners = [
        name or "the model"
        for name, module in model.named_modules()
        if module._backward_hooks or module._backward_pre_hooks
    ]
    owners += [name for name, weight in model.named_parameters() if weight._backward_hooks]
    return [f"the backward hook of {name}" for name in owners]


def _refuse_python_state(before: dict[str, Any], after: dict[str, Any], drawn: bytes) -> None:
    """For a call that repeats the last one. Its effect on the outputs may show only much later."""
    for name, value in after.items():
        if isinstance(value, int | float | str) and repr(before.get(name)) != repr(value):
            raise ExportError(
                f"forward changes the Python value {name}, which a graph would keep as it is now. "
                "Make it a buffer or an input"
            )
    if drawn != pickle.dumps(_host_random_state()):
        raise ExportError(
            "forward draws from Python's or NumPy's random numbers, and a graph would keep one "
            "draw. Use torch.rand, with torch.where in place of a branch"
        )


def _refuse_shared_memory(stored: _Tensors, changed: set[str]) -> None:
    """Two tensors on the same memory part when a model moves to a device, or is saved."""
    extents = []
    for name, x in stored.items():
        if x.numel():
            reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            end = x.data_ptr() + (reach + 1) * x.itemsize
            extents.append((str(x.device), x.data_ptr(), end, name))
    extents.sort()
    for i, (device, _, end, name) in enumerate(extents):
        for _, _, _, other in itertools.takewhile(
            lambda later, limit=(device, end): later[:2] < limit,  # type: ignore[misc]
            extents[i + 1 :],
        ):
            changes = any(stored[one].requires_grad or one in changed for one in (name, other))
            if changes and stored[name] is not stored[other]:
                raise ExportError(
                    f"{name} and {other} share their memory, and would part in training. Give both "
                    "the same Parameter, or take the view or the detach() in forward"
                )


def _write(programs: dict[str, ExportedProgram], record: dict[str, Any], file: Path) -> None:
    """`torch.export.load` finds the graph for evaluation. That for training shares its weights."""
    compact: dict[int, Tensor] = {}
    for program in programs.values():
        # PyTorch would write all the memory around a slice, which may be a data set.
        for stored in (program.state_dict, program.constants):
            for name, x in stored.items():
                if x.untyped_storage().nbytes() > x.nbytes:
                    copy = x.detach().clone()
                    is_parameter = isinstance(x, nn.Parameter)
                    copy = nn.Parameter(copy, x.requires_grad) if is_parameter else copy
                    stored[name] = compact.setdefault(id(x), copy)
        program.example_inputs = pytree.tree_map_only(
            Tensor, lambda x: x.new_zeros(()).expand(x.shape), program.example_inputs
        )
        for module in program.graph_module.modules():
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # lines of the source, and their paths
    training = io.BytesIO()
    weights = programs["training"].state_dict
    for name, weight in weights.items():
        weights[name] = (
            nn.Parameter(torch.zeros(1)) if isinstance(weight, nn.Parameter) else torch.zeros(1)
        )
    torch.export.save(programs["training"], training)
    with file.open("w+b") as output:
        extra = {"torchloop.json": json.dumps(record)}
        torch.export.save(programs["eval"], output, extra_files=extra)
    with zipfile.ZipFile(file, "a") as archive, zipfile.ZipFile(training) as source:
        top = archive.namelist()[0].partition("/")[0]
        for member in source.namelist():
            name = member.partition("/")[2]
            if name.startswith(("models/", "data/constants/")):
                archive.writestr(zipfile.ZipInfo(f"{top}/training/{name}"), source.read(member))


def to_onnx(archive: _Path, path: _Path) -> None:
    """Has PyTorch turn a `.pt2` into ONNX, and writes that once ONNX Runtime has matched it."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ExportError(f"{error}. Run: pip install onnxruntime onnxscript") from error
    try:
        with zipfile.ZipFile(archive) as opened:
            if not any(name.endswith("/models/model.json") for name in opened.namelist()):
                raise zipfile.BadZipFile("it has no graph")
    except (OSError, zipfile.BadZipFile) as error:
        raise ExportError(f"cannot read {archive} as a .pt2 archive: {error}") from error
    if Path(archive).resolve() == Path(path).resolve():
        raise ExportError(f"{path} is the archive itself. Give the ONNX file another name")
    with _staged(path) as staged, _random_state_kept(), torch.no_grad():
        with open(archive, "rb") as file:
            program = torch.export.load(file)
        sizes, model = _Sizes(program), program.module()
        trials = [[sizes.example], list(sizes.others())]
        trials += [[sizes.example | dict.fromkeys(group, 1)] for group in sizes.ones()]
        count = len(program.graph_signature.user_outputs)
        names = ["output"] if count == 1 else [f"output_{i}" for i in range(count)]
        try:
            converted: Any = torch.onnx.export(program, (), output_names=names, verbose=False)
            converted.save(staged)
            session = onnxruntime.InferenceSession(staged, providers=["CPUExecutionProvider"])
        except Exception as error:
            cause = str(error.__cause__ or error).strip()
            raise ExportError(f"{archive} does not become working ONNX: {cause}") from error
        # Dropout in eval mode is gone from this graph, and is still in the archive's.
        compare = not any(
            _may_draw(n.target) and "attention" not in str(n.target)
            for n in converted.exported_program.graph.nodes
        )
        for choices in trials:
            for choice in choices:
                _seed(0)
                leaves = list(map(_random_like, sizes.inputs, sizes.shapes(choice)))
                inputs = [leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)]
                args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
                try:
                    wanted = pytree.tree_leaves(model(*args, **kwargs))
                except Exception:
                    if choice == sizes.example:
                        raise
                    continue
                _require_like_onnx(session, inputs, wanted, compare)
                break


def _random_like(value: Any, shape: list[int]) -> Any:
    if not isinstance(value, Tensor):
        return value
    # 0 and 1 serve as indices and as masks.
    drawn = torch.rand(shape) if value.is_floating_point() else torch.rand(shape) > 0.3
    return drawn.to(value.device, value.dtype)


def _require_like_onnx(
    session: Any, inputs: list[Tensor], wanted: list[Any], by_value: bool
) -> None:
    where = f"at the size {[list(x.shape) for x in inputs]}"
    names = [one.name for one in session.get_inputs()]
    try:
        got = session.run(None, {n: x.cpu().numpy() for n, x in zip(names, inputs, strict=True)})
    except Exception as error:
        raise ExportError(f"{where}, ONNX Runtime fails: {error}") from error
    expected = [y.cpu() for y in wanted if isinstance(y, Tensor)]
    for i, (a, b) in enumerate(zip(expected, map(torch.as_tensor, got), strict=True)):
        if a.shape != b.shape:
            raise ExportError(f"{where}, ONNX Runtime's output {i} has the shape {list(b.shape)}")
        if a.dtype == torch.float64:  # whose constants PyTorch's exporter rounds to float
            a, b = a.float(), b.float()
        if by_value and _first_unlike({"y": a}, {"y": b}):
            most = (a.double() - b.double()).abs().max()
            raise ExportError(f"{where}, ONNX Runtime's output {i} is off by up to {most:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m torchloop")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "onnx", help="turn a .pt2 into ONNX, and check that with ONNX Runtime"
    )
    command.add_argument("archive", help="from tl::save_model or torchloop.export")
    command.add_argument("output", help="the ONNX file to write")
    flags = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        to_onnx(flags.archive, flags.output)
    except (ExportError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
