"""torchloop.export by itself: what it refuses, and what it leaves alone."""

import copy
import json
import random
import shutil
import sys
import zipfile

import pytest
import torch
import torchloop
from conftest import ROOT, run
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, middle=lambda net, h: h, prepare=lambda net: None):
        super().__init__()
        self.first, self.last, self.middle, self.count = nn.Linear(4, 4), nn.Linear(4, 2), middle, 0
        self.register_buffer("level", torch.zeros(4))
        prepare(self)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def function(name, forward, backward):
    def forward_pass(context, x):
        context.save_for_backward(x)
        return forward(x)

    members = {
        "forward": staticmethod(forward_pass),
        "backward": staticmethod(lambda context, g: backward(*context.saved_tensors, g)),
    }
    made = type(name, (torch.autograd.Function,), members)
    return lambda net, h: made.apply(h)


def clipped_by_a_hook(net, h):
    h.register_hook(lambda gradient: gradient.clamp(-5, 5))
    return h


def through_data(net, h):
    net.level.data = h.detach().mean(0)
    return h


def counting(net, h):
    net.count += 1
    return h * (net.count > 100)


REFUSED = {
    "the autograd.Function Rounded": Net(function("Rounded", torch.round, lambda x, g: g)),
    "the autograd.Function BehindZeros": Net(
        function("BehindZeros", torch.clone, lambda x, g: -g),
        lambda net: nn.init.zeros_(net.last.weight),
    ),
    "the backward hook of last": Net(
        prepare=lambda net: net.last.register_full_backward_hook(lambda _, g, __: (-g[0],))
    ),
    "the backward hook of first.bias": Net(
        prepare=lambda net: net.first.bias.register_hook(lambda g: g * 0)
    ),
    "a hook that forward registers": Net(clipped_by_a_hook),
    "buffer or weight level": Net(through_data),
    "level share their memory": Net(
        prepare=lambda net: setattr(net, "level", net.first.bias.detach())
    ),
    "the Python value count": Net(counting),
    "NumPy's random numbers": Net(lambda net, h: h * (random.random() < 0.999)),
    r"at the size \[\[4, 4\]\]": Net(lambda net, h: h * int(h.shape[0] * 0.5)),
    "one row": Net(lambda net, h: h - h.mean(0) if h.shape[0] > 1 else h),
    "fixes the batch size at 3": Net(lambda net, h: torch.stack(list(h))),
    "in eval mode.*Negated": Net(
        lambda net, h: (
            h if net.training else function("Negated", torch.clone, lambda x, g: -g)(net, h)
        )
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_graph_cannot_hold_is_refused_by_name_and_nothing_changes(tmp_path, cause):
    model, file = REFUSED[cause], tmp_path / "model.pt2"
    file.write_text("old")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(torchloop.ExportError, match=cause):
        torchloop.export(model, (torch.randn(3, 4),), file)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.count == 0


def test_a_function_with_the_usual_gradient_and_draws_in_another_order_pass(tmp_path):
    square = function("Square", torch.square, lambda x, g: 2 * x * g)
    torchloop.export(Net(square), torch.randn(3, 4), tmp_path / "a.pt2")

    def transposed_when_exported(net, h):
        return F.dropout(h.T.contiguous()).T if torch.compiler.is_exporting() else F.dropout(h)

    torchloop.export(Net(transposed_when_exported), torch.randn(3, 4), tmp_path / "b.pt2")
    other_rate = Net(lambda net, h: F.dropout(h, 0.1 if torch.compiler.is_exporting() else 0.2))
    with pytest.raises(torchloop.ExportError, match="output 0"):
        torchloop.export(other_rate, torch.randn(3, 4), tmp_path / "c.pt2")


@pytest.mark.parametrize("seed", range(4))
def test_any_mode_of_the_caller_gives_the_model_and_leaves_all_as_it_was(tmp_path, seed):
    choose = random.Random(seed).choice
    layers = [nn.BatchNorm1d(4), nn.Dropout(), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4)]
    model = nn.Sequential(nn.Linear(4, 4), *(choose(layers) for _ in range(4))).train(seed < 2)
    choose(model).train(seed >= 2)
    x = torch.randn(choose([1, 2, 5]), 4)
    model[0](x).sum().backward()

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        modes = [module.training for module in model.modules()]
        return [model.state_dict(), gradients, modes, torch.get_rng_state(), random.getstate()]

    before = copy.deepcopy(state())
    with [torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.no_grad()][seed]:
        torchloop.export(model, (x * 1,), tmp_path / "new/model.pt2")
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    other = torch.randn(7, 4)
    loaded = torch.export.load(tmp_path / "new/model.pt2").module()
    torch.testing.assert_close(loaded(other), model.eval()(other))


def test_the_archive_has_a_record_the_weights_once_and_no_data(tmp_path):
    data = torch.randn(50, 4)
    model = Net(lambda net, h: h + net.level, lambda net: setattr(net, "level", data[49]))
    torchloop.export(model, data[:3], tmp_path / "model.pt2")
    content = (tmp_path / "model.pt2").read_bytes()
    assert data[0].numpy().tobytes() not in content
    assert __file__.encode() not in content
    assert content.count(model.first.weight.detach().numpy().tobytes()) == 1
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        record = json.loads(archive.read("archive/extra/torchloop.json"))
    assert record["training"]["shapes"] == [[[3, 4]], [[3, 4]], [[4, 4]], [[1, 4]]]


def test_it_installs_with_pip_as_a_typed_package(tmp_path):
    source = shutil.copytree(ROOT / "python", tmp_path / "source")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source)
    assert (site / "torchloop/py.typed").exists()
    assert "ONNX" in run(sys.executable, "-m", "torchloop", "onnx", "--help", cwd=site).stdout
