"""Train a small GPT on characters, under any strategy, and print a sample.

python examples/gpt.py --strategy fsdp --devices 2
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fitlib import FitModule, Fitter, seed_everything
from fitlib.callbacks import ModelCheckpoint


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.queries_keys_values(self.attention_norm(hidden))
        parts = parts.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.mlp_norm(hidden))


class Transformer(nn.Module):
    def __init__(self, letters: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, max(width // 32, 1)) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, letters, bias=False)
        self.head.weight = self.letters.weight
        for table in (self.letters, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, codes: Tensor) -> Tensor:
        hidden = self.letters(codes) + self.places(
            torch.arange(codes.shape[1], device=codes.device)
        )
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


class GPT(FitModule):
    def __init__(self, alphabet: str, context: int, width: int, layers: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network: Transformer | None = None

    def configure_model(self) -> None:
        """Built here, the model is sharded as it grows, and so may be larger than a device."""
        if self.network is None:
            sizes = self.hparams
            self.network = Transformer(
                len(sizes.alphabet), sizes.context, sizes.width, sizes.layers
            )

    def loss(self, codes: Tensor) -> Tensor:
        return F.cross_entropy(self.network(codes[:, :-1]).flatten(0, 1), codes[:, 1:].flatten())

    def training_step(self, codes: Tensor) -> Tensor:
        loss = self.loss(codes)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, codes: Tensor) -> None:
        self.log("val_loss", self.loss(codes), prog_bar=True)

    def configure_optimizers(self) -> dict:
        groups = [
            {"params": [p for p in self.parameters() if p.dim() >= 2], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.hparams.lr, betas=(0.9, 0.95))
        steps = self.fitter.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(min((step + 1) / 20, 1 - step / steps), 0)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def write(self, text: str, length: int) -> str:
        alphabet = self.hparams.alphabet
        for _ in range(length):
            codes = torch.tensor([[alphabet.index(c) for c in text[-self.hparams.context :]]])
            chances = (self.network(codes)[0, -1] / 0.7).softmax(0)
            text += alphabet[chances.multinomial(1)]
        return text


def main() -> None:
    flags = flag_parser().parse_args()
    seed_everything(flags.seed)
    text = read_text(flags.text, at_least=20 * (flags.context + 1))
    alphabet = "".join(sorted(set(text)))
    numbers = {letter: number for number, letter in enumerate(alphabet)}
    rows = torch.tensor([numbers[c] for c in text]).unfold(0, flags.context + 1, flags.context)
    train, val = rows[: len(rows) * 19 // 20], rows[len(rows) * 19 // 20 :]

    checkpoint = ModelCheckpoint(save_last=True)
    fitter = Fitter(
        strategy=flags.strategy,
        devices=flags.devices,
        precision=flags.precision,
        max_steps=flags.steps,
        gradient_clip_val=1.0,
        log_every_n_steps=10,
        default_root_dir=flags.out,
        callbacks=[checkpoint],
    )
    module = GPT(alphabet, flags.context, flags.width, flags.layers, flags.lr)
    fitter.fit(
        module,
        DataLoader(train, flags.batch_size, shuffle=True, drop_last=len(train) > flags.batch_size),
        DataLoader(val, 64),
        ckpt_path="last" if flags.resume else None,
    )
    [scores] = fitter.validate(module, DataLoader(val, 64), verbose=False)

    if fitter.is_global_zero:  # any checkpoint opens in one process
        whole = GPT.load_from_checkpoint(checkpoint.last_model_path).eval()
        print(f"Validation loss: {scores['val_loss']:.4f} nats per character")
        print(f"Checkpoint: {checkpoint.last_model_path}")
        print(f"Sample:\n{whole.write(text[:8], 200)}")


def flag_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text, in place of Python's help pages")
    add("--out", metavar="FOLDER", help="where lightning_logs/ goes, if not here")
    add("--strategy", default="auto", help="cpu, ddp, fsdp, deepspeed_stage_3, xla, ...")
    add("--devices", default="auto", help="how many")
    add("--precision", default="32-true", help="or bf16-mixed, 16-mixed, ...")
    add("--steps", type=int, default=600, help="updates")
    add("--batch-size", type=int, default=16, help="on each rank")
    add("--context", type=int, default=64, help="characters")
    add("--width", type=int, default=128, choices=range(32, 16385, 32), metavar="N", help="32 * n")
    add("--layers", type=int, default=2, help="blocks")
    add("--lr", type=float, default=5e-3, help="the peak learning rate")
    add("--seed", type=int, default=0, help="of weights and data order")
    add("--resume", action="store_true", help="go on from the newest checkpoint")
    return parser


def read_text(path: Path | None, at_least: int) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if len(text) < at_least:
        sys.exit(f"{path} has {len(text):,} characters, but this needs {at_least:,} or more.")
    return text


if __name__ == "__main__":
    main()
