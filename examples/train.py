"""Trains a small transformer on the bytes of a text, in bf16 and with each recipe, from one seed.

python examples/train.py TEXT losses.json
python examples/train.py --plot losses.json training.png
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import qgen

LAYERS, WIDTH, HEADS, LENGTH, BATCH = 4, 256, 4, 256, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.rms_norm(x, [WIDTH])).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]))))


class Model(nn.Module):
    def __init__(self, recipe: str) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(LAYERS))), nn.Linear(WIDTH, 256)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        for block in self.blocks if recipe != "bf16" else ():
            for name, linear in block.named_children():
                setattr(block, name, qgen.TrainingLinear.from_linear(linear, recipe=recipe))

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.blocks(self.tokens(windows[:, :-1]) + self.places.weight)
            return F.cross_entropy(self.head(F.rms_norm(x, [WIDTH])).mT.float(), windows[:, 1:])


def train(text: Tensor, recipe: str, steps: int) -> dict[str, list[float] | float]:
    """The loss of each step, and at the end that of the text's last twentieth, which is held out."""
    torch.manual_seed(0)
    model, cut = Model(recipe).to(text.device), len(text) * 19 // 20
    windows, losses = text[:cut].unfold(0, LENGTH + 1, 1), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False
    )
    for starts in torch.randint(len(windows), (steps, BATCH)).to(text.device):
        losses.append(model(windows[starts]))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    with torch.no_grad():
        held_out = model(text[cut:].unfold(0, LENGTH + 1, LENGTH))
        return {"losses": torch.stack(losses).tolist(), "held_out": float(held_out)}


def plot(runs: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="tight").subplots()
    for recipe, run in runs.items():
        means = torch.tensor(run["losses"]).unfold(0, 20, 10).mean(1)
        axes.plot(
            range(10, 10 * len(means) + 1, 10), means, label=f"{recipe}, {run['held_out']:.3f} held out"
        )
    axes.set(xlabel="step", ylabel="loss in nats a byte, over 20 steps", ylim=(None, 3))
    axes.legend()
    axes.figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", action="store_true")
    options = parser.parse_args()
    if options.plot:
        plot(json.loads(options.source.read_text()), options.result)
    else:
        text = torch.tensor(
            [*options.source.read_bytes()], device=torch.accelerator.current_accelerator(True)
        )
        runs = {recipe: train(text, recipe, options.steps) for recipe in ("bf16", "deepseek", "nvfp4")}
        options.result.write_text(json.dumps(runs))
