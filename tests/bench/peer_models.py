"""The architectures of examples/models and served_models.h, in Python, with random weights."""

from collections.abc import Callable

import torch
from torch import nn


class Layer(nn.Module):  # type: ignore[misc]
    """One layer of GPT-2 without dropout, or of a ViT if it is not causal."""

    def __init__(self, width: int, heads: int, causal: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(approximate="tanh" if causal else "none"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(x).chunk(3, 2)
        )
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.project(y.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self, words: int = 50257, width: int = 768, layers: int = 12) -> None:
        super().__init__()
        self.tokens = nn.Embedding(words, width)
        self.positions = nn.Embedding(1024, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.layers = nn.Sequential(
            *(Layer(width, width // 64) for _ in range(layers)), nn.LayerNorm(width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return nn.functional.linear(self.layers(x), self.tokens.weight)


class LlamaLayer(nn.Module):  # type: ignore[misc]
    """A layer of width 384, with six heads of queries and two of keys."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(384, 1e-5) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(384, n, False) for n in (384, 128, 128))
        self.out = nn.Linear(384, 384, False)
        self.gate, self.up = nn.Linear(384, 1024, False), nn.Linear(384, 1024, False)
        self.down = nn.Linear(1024, 384, False)
        angles = torch.outer(
            torch.arange(128.0), 1e4 ** -(torch.arange(32) / 32)
        ).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def turn(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norms[0](x)
        q, k, v = (p(y).unflatten(2, (-1, 64)).transpose(1, 2) for p in self.qkv)
        y = nn.functional.scaled_dot_product_attention(
            self.turn(q), self.turn(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


def llama() -> nn.Sequential:
    layers = (LlamaLayer() for _ in range(4))
    head = (nn.RMSNorm(384, 1e-5), nn.Linear(384, 4096, False))
    return nn.Sequential(nn.Embedding(4096, 384), *layers, *head)


def convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


class ResNetBlock(nn.Module):  # type: ignore[misc]
    def __init__(
        self, inputs: int, width: int, stride: int, is_bottleneck: bool
    ) -> None:
        super().__init__()
        relu = nn.ReLU(inplace=True)
        outputs = 4 * width if is_bottleneck else width
        if is_bottleneck:
            first = [
                convolution(inputs, width, 1),
                relu,
                convolution(width, width, 3, stride),
            ]
        else:
            first = [convolution(inputs, width, 3, stride)]
        self.branch = nn.Sequential(
            *first, relu, convolution(width, outputs, 1 if is_bottleneck else 3)
        )
        self.skip = (
            nn.Identity()
            if inputs == outputs
            else convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.branch(x)
        y += self.skip(x)
        return y.relu_()


def resnet(depths: tuple[int, ...], is_bottleneck: bool) -> nn.Sequential:
    parts = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for level, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if level > 0 and block == 0 else 1
            parts.append(ResNetBlock(inputs, 64 << level, stride, is_bottleneck))
            inputs = (256 if is_bottleneck else 64) << level
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return nn.Sequential(*parts, *head)


def resnet18() -> nn.Sequential:
    return resnet((2, 2, 2, 2), False)


def resnet50() -> nn.Sequential:
    return resnet((3, 4, 6, 3), True)


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


class Excite(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, narrow, 1),
            nn.SiLU(),
            nn.Conv2d(narrow, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


def mobile_net(efficient: bool) -> nn.Sequential:
    """MobileNetV2, or EfficientNet-B0."""
    activation = nn.SiLU() if efficient else nn.ReLU6()
    stages = zip(
        (16, 24, 40, 80, 112, 192, 320)
        if efficient
        else (16, 24, 32, 64, 96, 160, 320),
        (1, 2, 2, 3, 3, 4, 1) if efficient else (1, 2, 3, 4, 3, 3, 1),
        (1, 2, 2, 2, 1, 2, 1),
        (3, 3, 5, 3, 5, 5, 3) if efficient else (3,) * 7,
        strict=True,
    )
    parts = [convolution(3, 32, 3, 2), activation]
    inputs = 32
    for outputs, blocks, first_stride, size in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * (1 if outputs == 16 else 6)
            block = [convolution(inputs, wide, 1), activation] if wide > inputs else []
            block += [convolution(wide, wide, size, stride, wide), activation]
            block += [Excite(wide, inputs // 4)] if efficient else []
            block.append(convolution(wide, outputs, 1))
            adds = inputs == outputs and stride == 1
            parts.append((Residual if adds else nn.Sequential)(*block))
            inputs = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*parts, convolution(inputs, 1280, 1), activation, *head)


class ChannelsLast(nn.Module):  # type: ignore[misc]
    """Runs its layers on the channels of each pixel, and may scale the result."""

    def __init__(self, *layers: nn.Module, scaled: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.gamma = nn.Parameter(torch.rand(scaled)) if scaled else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.layers(x.permute(0, 2, 3, 1))
        return (y if self.gamma is None else self.gamma * y).permute(0, 3, 1, 2)


def convnext_tiny() -> nn.Sequential:
    parts = [nn.Conv2d(3, 96, 4, 4), ChannelsLast(nn.LayerNorm(96))]
    for width, blocks in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width > 96:
            parts.append(ChannelsLast(nn.LayerNorm(width // 2)))
            parts.append(nn.Conv2d(width // 2, width, 2, 2))
        for _ in range(blocks):
            mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
            parts.append(
                Residual(mix, ChannelsLast(nn.LayerNorm(width), *mlp, scaled=width))
            )
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768)]
    return nn.Sequential(*parts, *head, nn.Linear(768, 1000))


class UNet(nn.Module):  # type: ignore[misc]
    """One level of a U-Net, with all below it."""

    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()

        def twice(first: int) -> nn.Sequential:
            layers = [convolution(first, width, 3), convolution(width, width, 3)]
            return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU())

        self.down = twice(inputs)
        self.below = None
        if levels > 0:
            self.below = nn.Sequential(
                nn.MaxPool2d(2),
                UNet(width, 2 * width, levels - 1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.up = twice(2 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


class Vit(nn.Module):  # type: ignore[misc]
    """ViT-S/16."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 384, 16, 16)
        self.first = nn.Parameter(torch.randn(1, 1, 384))
        self.positions = nn.Parameter(torch.randn(1, 197, 384))
        layers = (Layer(384, 6, causal=False) for _ in range(12))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(384))
        self.head = nn.Linear(384, 1000)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = torch.cat([self.first, self.patches(image).flatten(2).transpose(1, 2)], 1)
        return self.head(self.layers(x + self.positions)[:, 0])


class LayerByHand(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
        self.out = nn.Linear(256, 256)
        self.mlp = nn.Sequential(
            nn.LayerNorm(256),
            Residual(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)),
            nn.LayerNorm(256),
        )
        self.register_buffer("future", torch.ones(256, 256, dtype=torch.bool).triu(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (p(x).view(-1, 256, 8, 32).transpose(1, 2) for p in self.projections)
        scores = (q @ k.transpose(-2, -1) / 32**0.5).masked_fill(self.future, -1e9)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape)
        return self.mlp(x + self.out(mixed))


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self, kind: type[nn.Module]) -> None:
        super().__init__()
        self.words = nn.Embedding(1000, 128)
        self.layers = kind(128, 256, 2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(512, 50)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tags(self.layers(self.words(tokens))[0])


def convolutions_1d() -> nn.Sequential:
    parts = []
    for i, dilation in enumerate((1, 2, 4, 8, 1, 2)):
        layer = nn.Conv1d(128 if i else 40, 128, 5, 1, 2 * dilation, dilation)
        parts += [layer, nn.BatchNorm1d(128), nn.ReLU()]
    return nn.Sequential(*parts, nn.Conv1d(128, 32, 1))


def board_tower() -> nn.Sequential:
    parts = [convolution(3, 64, 3), nn.ReLU()]
    for _ in range(6):
        block = Residual(convolution(64, 64, 3), nn.ReLU(), convolution(64, 64, 3))
        parts += [block, nn.ReLU()]
    head = [convolution(64, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(84, 7)]
    return nn.Sequential(*parts, *head)


def atari() -> nn.Sequential:
    parts = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
    parts += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*parts, nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 18))


def policy() -> nn.Sequential:
    parts = [nn.Linear(24, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()]
    return nn.Sequential(*parts, nn.Linear(256, 6))


def transformer_by_hand() -> nn.Sequential:
    layers = (LayerByHand() for _ in range(4))
    return nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000))


IMAGE = (1, 3, 224, 224)
# Each model with the sizes of its input. One of two dimensions is of tokens, but the policy's.
SERVED: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet": (resnet50, IMAGE),
    "gpt": (Gpt2, (1, 128)),
    "mobilenet": (lambda: mobile_net(False), IMAGE),
    "efficientnet": (lambda: mobile_net(True), IMAGE),
    "convnext": (convnext_tiny, IMAGE),
    "unet": (
        lambda: nn.Sequential(UNet(3, 32, 4), nn.Conv2d(32, 2, 1)),
        (1, 3, 128, 128),
    ),
    "vit": (Vit, IMAGE),
    "by_hand": (transformer_by_hand, (2, 256)),
    "lstm": (lambda: Tagger(nn.LSTM), (8, 50)),
    "gru": (lambda: Tagger(nn.GRU), (1, 100)),
    "conv1d": (convolutions_1d, (1, 40, 1000)),
    "tower": (board_tower, (16, 3, 6, 7)),
    "atari": (atari, (1, 4, 84, 84)),
    "policy": (policy, (1, 24)),
}
