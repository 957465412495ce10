"""Train an LSTM on the characters of Python's reference, with truncated backpropagation."""

import math
from pydoc_data.topics import topics

import torch
from flags import fitter_options, flag_parser  # the file beside this one
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fitlib import Fitter, seed_everything
from fitlib.tasks import TruncatedBPTT, WarmupLR

LENGTH = 512
State = tuple[Tensor, Tensor] | None


class CharacterModel(nn.Module):
    def __init__(self, characters: int, size: int = 256) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(characters, 48), nn.LSTM(48, size, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(size, characters))

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        outputs, state = self.lstm(self.embed(tokens), state)
        return self.head(outputs), state


def read_text() -> str:
    """Join the help topics. They quote each other, so each paragraph is kept only once."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


@torch.no_grad()
def continuation(model: nn.Module, alphabet: list[str], text: str, count: int) -> str:
    tokens, state = torch.tensor([list(map(alphabet.index, text))]), None
    for _ in range(count):
        logits, state = model(tokens, state)
        tokens = torch.multinomial((logits[:, -1] / 0.5).softmax(-1), 1)
        text += alphabet[int(tokens)]
    return text


def main() -> None:
    parser = flag_parser(__doc__, epochs=8)
    parser.add_argument("--update", default="chunk", help='per "chunk" (default) or "batch"')
    flags = parser.parse_args()
    seed_everything(0)
    text = read_text()
    alphabet = sorted(set(text))
    rows = torch.tensor(list(map(alphabet.index, text))).unfold(0, LENGTH + 1, LENGTH)
    train, val = (
        TensorDataset(part[:, :-1], part[:, 1:])
        for part in rows.tensor_split([len(rows) * 9 // 10])
    )

    task = TruncatedBPTT(
        CharacterModel(len(alphabet)),
        nn.CrossEntropyLoss(),
        torch.optim.AdamW,
        chunk_size=64,
        update=flags.update,
        lr=1e-2,
        scheduler=lambda optimizer, total: WarmupLR(optimizer, 0, total),
    )
    fitter = Fitter(gradient_clip_val=1.0, log_every_n_steps=5, **fitter_options(flags))
    loaders = DataLoader(train, batch_size=16, shuffle=True), DataLoader(val, batch_size=64)
    fitter.fit(task, *loaders, ckpt_path=flags.resume)

    bits = fitter.callback_metrics["val_loss"] / math.log(2)
    fitter.print(f"Bits per character: {bits:.3f} on the last tenth of {len(text):,} characters")
    fitter.print(continuation(task.model.eval(), alphabet, "The function ", 200))


if __name__ == "__main__":
    main()
