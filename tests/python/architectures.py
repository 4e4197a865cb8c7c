"""Small, randomly initialized models to export, each with the inputs of any batch and length."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torchloop
from torch import nn
from torch.export import Dim


@dataclass
class Architecture:
    model: nn.Module
    inputs: Callable[[int, int], dict[str, torch.Tensor]]
    # For each input, the dimensions that vary.
    dynamic: dict[str, tuple[int, ...]]
    # Arguments that are no tensors.
    fixed: dict | None = None
    exporting: Callable = nullcontext

    def _arguments(self):
        fixed = self.fixed or {}
        shapes = {name: dict.fromkeys(axes, Dim.AUTO) for name, axes in self.dynamic.items()}
        return {
            "kwargs": self.inputs(3, 6) | fixed,
            "dynamic_shapes": shapes | dict.fromkeys(fixed),
        }

    def export(self, path):
        with self.exporting():
            torchloop.export(self.model, (), path, **self._arguments())

    def export_plainly(self, path, training=True):
        with self.exporting():
            program = torch.export.export(self.model.train(training), (), **self._arguments())
        torch.export.save(program, path)
        return program


def tokens(batch, length):
    return torch.randint(3, 50, (batch, length))


def padding_mask(batch, length):
    return (torch.arange(length) < torch.randint(2, length + 1, (batch, 1))).long()


def text_model(model, **fixed):
    return Architecture(
        model, lambda b, n: {"input_ids": tokens(b, n)}, {"input_ids": (0, 1)}, fixed
    )


def image_model(model, name, side):
    return Architecture(model, lambda b, _: {name: torch.randn(b, 3, side, side)}, {name: (0,)})


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=32)
    return text_model(GPT2LMHeadModel(config), use_cache=False)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=50, num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1, **SMALL
    )
    return text_model(LlamaForCausalLM(config), use_cache=False)


def bert():
    from transformers import BertConfig, BertModel

    return Architecture(
        BertModel(BertConfig(vocab_size=50, num_attention_heads=2, **SMALL)),
        lambda b, n: {"input_ids": tokens(b, n), "attention_mask": padding_mask(b, n)},
        {"input_ids": (0, 1), "attention_mask": (0, 1)},
    )


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return Architecture(
        T5ForConditionalGeneration(config),
        lambda b, n: {"input_ids": tokens(b, n), "decoder_input_ids": tokens(b, n - 1)},
        {"input_ids": (0, 1), "decoder_input_ids": (0, 1)},
        {"use_cache": False},
    )


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=16, patch_size=8, num_attention_heads=2, hidden_dropout_prob=0.1, **SMALL
    )
    return image_model(ViTForImageClassification(config), "pixel_values", 16)


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = WhisperConfig(
        vocab_size=50,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=10,
        dropout=0.1,
        pad_token_id=0,
        **{f"{side}_{key}": each[key] for side in ("encoder", "decoder") for key in each},
    )
    return Architecture(
        WhisperForConditionalGeneration(config),
        lambda b, n: {"input_features": torch.randn(b, 8, 20), "decoder_input_ids": tokens(b, n)},
        {"input_features": (0,), "decoder_input_ids": (0, 1)},
        {"use_cache": False},
    )


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return image_model(ResNetForImageClassification(config), "pixel_values", 32)


def efficientnet():
    import timm

    model = timm.create_model("test_efficientnet", num_classes=5, drop_rate=0.1, drop_path_rate=0.2)
    # In double: timm needs another build of PyTorch than the driver's, and its many norms magnify
    # what their kernels round differently.
    inputs = lambda b, _: {"x": torch.randn(b, 3, 64, 64).double()}  # noqa: E731
    return Architecture(model.double(), inputs, {"x": (0,)})


def unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        dropout=0.1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D"),
    )
    return Architecture(
        model,
        lambda b, n: {"sample": torch.randn(b, 3, 2 * n, 8), "timestep": torch.randint(99, (b,))},
        {"sample": (0, 2), "timestep": (0,)},
        {"return_dict": False},
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 8, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        states, last = self.gru(x)
        return self.head(states), last


def gru():
    # Without this, the export fixes the length.
    from torch.export._patches import register_gru_while_loop_decomposition

    return Architecture(
        Recurrent(),
        lambda b, n: {"x": torch.randn(b, n, 4)},
        {"x": (0, 1)},
        exporting=register_gru_while_loop_decomposition,
    )


class Spectral(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(4, 4, 3, dtype=torch.cfloat) / 4)
        self.local = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        low = torch.einsum("bim,iom->bom", torch.fft.rfft(x)[..., :3], self.modes)
        return (torch.fft.irfft(low, n=x.shape[-1]) + self.local(x)).tanh()


def spectral():
    return Architecture(Spectral(), lambda b, n: {"x": torch.randn(b, 4, 2 * n)}, {"x": (0, 2)})


class Blocks(nn.Module):
    """What the others lack: blocks, constants, ties, frozen weights and arithmetic on sizes."""

    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.tied.bias.requires_grad_(False)
        self.norm = nn.InstanceNorm1d(4, track_running_stats=True)
        self.scale = torch.rand(4)
        self.register_buffer("shift", torch.rand(2, 4)[1], persistent=False)

    def forward(self, x):
        batch, length, _ = x.shape
        h = self.norm(self.tied(self.first(x)).mT).mT * self.scale + self.shift
        with torch.no_grad():
            level = h.square().mean() / length**0.5
        with torch.autocast("cpu", enabled=False):
            h = self.first(h) * level + torch.tensor([1.0, 2, 3, 4])
        h = torch.cond(x.sum() > 0, torch.sin, torch.cos, (h,))
        low, _ = h.masked_fill(h > 0.99, float("inf")).clamp(max=2).chunk(2, -1)
        pooled = h.reshape(batch * length, 4)[: (batch * length + 1) // 2 - length % 2].amax(0)
        return {"low": low[:, torch.arange(length).flip(0)], "rest": (pooled, h[h > 0].mean())}


def blocks():
    return Architecture(Blocks(), lambda b, n: {"x": torch.randn(b, n, 4)}, {"x": (0, 1)})


ALL = {
    make.__name__: make
    for make in (
        gpt2,
        llama,
        bert,
        t5,
        vit,
        whisper,
        resnet,
        efficientnet,
        unet,
        gru,
        spectral,
        blocks,
    )
}
