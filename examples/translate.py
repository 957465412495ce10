"""Score t5-small's German against that of Django's translators, by generating."""

import importlib.metadata
import re

from flags import fitter_options, flag_parser  # the file beside this one
from torch.utils.data import DataLoader
from torchmetrics.functional.text import chrf_score, sacre_bleu_score
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from fitlib import Fitter
from fitlib.tasks import TransformersTask


def read_sentences() -> dict[str, str]:
    """Return Django's messages that are whole sentences with no markup, the shortest first."""
    pairs = {}
    for file in sorted(importlib.metadata.files("django") or []):
        if file.match("de/LC_MESSAGES/*.po"):
            text = file.read_text("utf-8").replace('"\n"', "")  # long strings span lines
            pairs |= re.findall(r'(?m)^msgid "([A-Z][\w ,.-]+[.?!])"\nmsgstr "([^"\\]+)"$', text)
    return {english: pairs[english] for english in sorted(pairs, key=len) if english.count(" ") > 2}


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--beams", type=int, default=4, help="1 is greedy (default: 4)")
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(flags.model)
    sentences = read_sentences()
    samples = [
        tokenizer(f"translate English to German: {english}", text_target=german)
        for english, german in sentences.items()
    ]
    fitter = Fitter(logger=False, **fitter_options(flags))

    def compute_metrics(predictions: list[str], references: list[str]) -> dict[str, float]:
        for english, german in list(zip(sentences, predictions, strict=False))[::40]:
            fitter.print(f"{english}\n  {german}")
        choices = [[reference] for reference in references]
        return {
            "bleu": 100 * float(sacre_bleu_score(predictions, choices)),
            "chrf": 100 * float(chrf_score(predictions, choices, n_word_order=0)),
            "sentences": len(predictions),
        }

    task = TransformersTask(
        model,
        tokenizer=tokenizer,
        generate={"num_beams": flags.beams, "max_new_tokens": 100},
        compute_metrics=compute_metrics,
    )
    fitter.test(task, DataLoader(samples, 8, collate_fn=DataCollatorForSeq2Seq(tokenizer)))


if __name__ == "__main__":
    main()
