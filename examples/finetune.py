"""Fine-tune a pretrained encoder with a weighted loss, to tell how strong a word's sentiment is."""

import importlib.metadata
import zlib
from pathlib import Path

import torch
from flags import fitter_options, flag_parser  # the file beside this one
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from fitlib import Fitter, seed_everything
from fitlib.tasks import TransformersTask

CLASSES = ["very negative", "negative", "positive", "very positive"]


def read_lexicon() -> dict[str, int]:
    """Class VADER's words by the mean of ten people's ratings, which go from -4 to 4."""
    package = importlib.metadata.distribution("vaderSentiment")
    lines = package.locate_file("vaderSentiment/vader_lexicon.txt").read_text("utf-8").splitlines()
    ratings = {word: float(mean) for word, mean, *_ in (line.split("\t") for line in lines)}
    words = (word for word in ratings if word.isalpha() and len(word) > 3)
    return {
        word: (ratings[word] > -2.5) + (ratings[word] > 0) + (ratings[word] >= 2.5)
        for word in words
    }


def recalls(logits: list[list[float]], labels: list[int]) -> dict[str, float]:
    guesses, truth = torch.tensor(logits).argmax(1), torch.tensor(labels)
    found = torch.stack([(guesses[truth == c] == c).float().mean() for c in range(len(CLASSES))])
    return {"mean_recall": float(found.nanmean()), "rare_recall": float(found[[0, 3]].nanmean())}


def main() -> None:
    parser = flag_parser(__doc__, epochs=2)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--unweighted", action="store_true", help="weigh all classes alike")
    flags = parser.parse_args()
    seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        flags.model, id2label=dict(enumerate(CLASSES))
    )

    train, test = [], []
    for word, label in read_lexicon().items():
        held_out = zlib.crc32(word[:4].encode()) % 5 == 0  # "adore" stays with "adored"
        (test if held_out else train).append({**tokenizer(word), "labels": label})
    counts = torch.tensor([sample["labels"] for sample in train]).bincount()

    task = TransformersTask(
        model,
        lr=2e-4,
        warmup_steps=10,
        weight_decay=0.01,
        class_weights=None if flags.unweighted else 1 / counts,
        tokenizer=tokenizer,
        compute_metrics=recalls,
    )
    collate = DataCollatorWithPadding(tokenizer)
    fitter = Fitter(gradient_clip_val=1.0, log_every_n_steps=10, **fitter_options(flags))
    fitter.print(f"Words in each class: {counts.tolist()} to train, and {len(test)} in all to test")
    fitter.fit(
        task, DataLoader(train, 64, shuffle=True, collate_fn=collate), ckpt_path=flags.resume
    )
    fitter.test(task, DataLoader(test, 128, collate_fn=collate))

    folder = Path(fitter.log_dir) / "model"
    task.save_pretrained(folder)
    if fitter.is_global_zero:
        loaded = AutoModelForSequenceClassification.from_pretrained(folder)
        words = ["atrocious", "awkward", "agreeable", "magnificent"]
        inputs = AutoTokenizer.from_pretrained(folder)(words, padding=True, return_tensors="pt")
        for word, label in zip(words, loaded(**inputs).logits.argmax(1).tolist(), strict=True):
            print(f"{word}: {loaded.config.id2label[label]}")
        print(f"Export: {folder}")


if __name__ == "__main__":
    main()
