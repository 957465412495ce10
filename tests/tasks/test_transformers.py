"""TransformersTask against the Transformers Trainer, plain loops and `generate` itself."""

import math

import pytest
import torch
import transformers as hf
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fitlib.tasks import TransformersTask
from fitlib.testing.suite.toys import MemoryLogger, assert_same_weights, quiet_fitter
from tests.checks import SGD, also_sharded, assert_resumes_exactly, seeded

PAD, END, WORDS = 0, 1, 12


def tiny(kind, dropout=0.0):
    ids = {"vocab_size": WORDS, "pad_token_id": PAD, "eos_token_id": END}
    if kind == "causal":
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
        config = hf.GPT2Config(**ids, **drops, **sizes, bos_token_id=END, initializer_range=0.3)
        return seeded(lambda: hf.GPT2LMHeadModel(config))
    if kind == "seq2seq":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(**ids, **sizes, dropout_rate=dropout, decoder_start_token_id=PAD)
        return seeded(lambda: hf.T5ForConditionalGeneration(config))
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(
        **ids, **drops, **sizes, intermediate_size=16, num_labels=3, initializer_range=0.3
    )
    build = hf.BertForTokenClassification if kind == "tokens" else hf.BertForSequenceClassification
    return seeded(lambda: build(config))


def samples(kind, count):
    generator, made = torch.Generator().manual_seed(0), []
    for _ in range(count):
        length = int(torch.randint(3, 10, (), generator=generator))
        tokens = torch.randint(2, WORDS, (length,), generator=generator).tolist()
        labels = {
            "causal": [-100, -100, *tokens[2:]] if length % 2 else [-100, *tokens[1:]],
            "seq2seq": [*tokens[:1:-1], END],
            "tokens": [token % 3 if token > 3 else -100 for token in tokens[:-1]] + [0],
            "classes": tokens[0] % 3,
        }[kind]
        made.append({"input_ids": tokens, "attention_mask": [1] * length, "labels": labels})
    return made


def collate(rows):
    batch = {}
    for key in rows[0]:
        values = [torch.tensor(row[key]) for row in rows]
        padding = -100 if key == "labels" else PAD
        pad = torch.nn.utils.rnn.pad_sequence
        batch[key] = pad(values, True, padding) if values[0].dim() else torch.stack(values)
    return batch


def batches(kind, count, size, **options):
    return DataLoader(samples(kind, count), size, collate_fn=collate, **options)


# When it accumulates for BERT, the Trainer of version 5.27 adds the batches' means up undivided.
@pytest.mark.parametrize(("kind", "accumulate"), [("classes", 1), ("causal", 2), ("seq2seq", 1)])
def test_the_loss_curve_and_the_weights_are_those_of_the_transformers_trainer(kind, accumulate):
    shared = {"weight_decay": 0.1, "warmup_steps": 3}
    data = samples(kind, 32)

    class InOrder(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

    arguments = hf.TrainingArguments(
        "trainer",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=accumulate,
        learning_rate=3e-3,
        num_train_epochs=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **shared,
    )
    trainer = InOrder(tiny(kind), arguments, data_collator=collate, train_dataset=data)
    trainer.train()
    expected = [row["loss"] for row in trainer.state.log_history if "loss" in row]

    windows = []

    class Summing(TransformersTask):
        def on_before_backward(self, loss):
            windows.append(float(loss.detach()))

    task = Summing(tiny(kind), lr=3e-3, **shared)
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 1.0}
    logger = MemoryLogger()
    fitter = quiet_fitter(max_epochs=4, logger=logger, log_every_n_steps=1, **options)
    fitter.fit(task, batches(kind, 32, 4))

    curve = torch.tensor(windows).view(-1, accumulate).sum(1).tolist()
    assert len(expected) == 32 // accumulate
    assert expected[-1] < expected[0]
    assert curve == pytest.approx(expected, abs=1e-5)
    assert accumulate > 1 or logger.column("loss") == pytest.approx(expected, abs=1e-5)
    batch = collate(data)
    torch.testing.assert_close(
        task(**batch).logits, trainer.model(**batch).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["causal", "seq2seq", "tokens", "classes"])
def test_uneven_labels_and_class_weights_give_the_update_of_one_big_batch(on, kind):
    class_weights = torch.tensor([0.2, 1.0, 5.0]) if kind == "classes" else None
    task = TransformersTask(tiny(kind), SGD, class_weights=class_weights)
    on.fitter(max_epochs=1, accumulate_grad_batches=5).fit(task, batches(kind, 13, 3))

    model, batch = tiny(kind), collate(samples(kind, 13))
    outputs = model(**batch)
    weighted = kind == "classes" and F.cross_entropy(outputs.logits, batch["labels"], class_weights)
    (weighted or outputs.loss).backward()
    SGD(model.parameters()).step()
    assert_same_weights(task.model, model, within=1e-5)


@also_sharded
def test_matrices_decay_and_vectors_do_not_whatever_shape_their_shards_have(on):
    class Still(TransformersTask):
        def compute_loss(self, outputs, batch):
            return 0 * outputs.loss

    task = Still(tiny("causal"), lr=0.5, weight_decay=0.5)
    on.fitter(max_steps=1).fit(task, batches("causal", 4, 2))
    before = tiny("causal").state_dict()
    assert_same_weights(task.model, {n: p * 0.75 if p.dim() > 1 else p for n, p in before.items()})


def test_a_causal_models_first_label_has_no_weight():
    batch = {"input_ids": torch.ones(2, 5).long(), "labels": torch.ones(2, 5).long()}
    assert TransformersTask(tiny("causal")).loss_weight(batch) == 8
    assert TransformersTask(tiny("seq2seq")).loss_weight(batch) == 10


def test_compute_loss_can_be_overridden():
    class Doubled(TransformersTask):
        def compute_loss(self, outputs, batch):
            return 2 * outputs.loss

    plain, doubled = (
        quiet_fitter().validate(kind(tiny("causal")), batches("causal", 5, 2), verbose=False)[0]
        for kind in (TransformersTask, Doubled)
    )
    assert doubled["val_loss"] == pytest.approx(2 * plain["val_loss"])
    assert "val_perplexity" not in doubled


@also_sharded
@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_evaluation_generates_what_the_model_does_for_each_sample_alone(on, kind):
    seen, options = [], {"max_new_tokens": 6, "num_beams": 2 if kind == "seq2seq" else 1}

    def compute_metrics(predictions, references):
        seen.append((predictions, references))
        return {"count": len(predictions)}

    task = TransformersTask(tiny(kind), generate=options, compute_metrics=compute_metrics)
    (metrics,) = on.fitter().test(task, batches(kind, 7, 3), verbose=False)

    model, predictions, references = tiny(kind).eval(), [], []
    for row in samples(kind, 7):
        given = row["input_ids"][: row["labels"].count(-100) or None]
        made = model.generate(torch.tensor([given]), **options)[0].tolist()
        made = made[len(given) if kind == "causal" else 1 :]
        predictions.append(made[: made.index(END)] if END in made else made)
        references.append([token for token in row["labels"] if token not in (-100, END)])
    assert seen == [(predictions, references)]
    loss = model(**collate(samples(kind, 7))).loss.item()
    assert metrics["test_count"] == 7
    assert metrics["test_loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["test_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert [row for rows in on.fitter().predict(task, batches(kind, 7, 3)) for row in rows] == (
        predictions
    )


@pytest.mark.parametrize("kind", ["classes", "tokens"])
def test_a_classifier_reports_accuracy_and_hands_over_its_predictions(on, kind):
    seen = []
    task = TransformersTask(tiny(kind), compute_metrics=lambda *both: seen.extend(both) or {})
    (metrics,) = on.fitter().validate(task, batches(kind, 11, 4), verbose=False)

    batch = collate(samples(kind, 11))
    logits, labels = tiny(kind).eval()(**batch).logits, batch["labels"]
    right = (logits.argmax(-1) == labels)[labels != -100]
    assert metrics["val_accuracy"] == pytest.approx(right.float().mean().item())
    if kind == "classes":
        torch.testing.assert_close(torch.tensor(seen[0]), logits.detach())
        assert seen[1] == labels.tolist()
    else:
        pairs = zip(logits.argmax(-1), labels, strict=True)
        assert seen[0] == [guess[row != -100].tolist() for guess, row in pairs]
        assert seen[1] == [row[row != -100].tolist() for row in labels]


@also_sharded
@pytest.mark.parametrize("when", ["on_train_end", "after"])
def test_the_export_loads_with_from_pretrained_and_has_the_trained_weights(on, when):
    task = TransformersTask(tiny("causal"), SGD)
    hooks = {when: lambda _: task.save_pretrained("my [model]")} if when != "after" else {}
    on.fitter(max_steps=1, accumulate_grad_batches=2, callbacks=hooks).fit(
        task, batches("causal", 4, 2)
    )
    if when == "after":
        task.save_pretrained("my [model]")

    expected = tiny("causal")
    expected(**collate(samples("causal", 4))).loss.backward()
    SGD(expected.parameters()).step()
    loaded = hf.AutoModelForCausalLM.from_pretrained("my [model]")
    assert_same_weights(loaded, expected, within=1e-5)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_it_resumes_exactly(on):
    def build():
        task = TransformersTask(tiny("causal", dropout=0.1).eval(), lr=1e-2, warmup_steps=2)
        assert task.model.training
        return task, [batches("causal", 10, 2, shuffle=True), batches("causal", 3, 2)], []

    assert_resumes_exactly(on, build, every=5)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("classes", {"generate": {}}, "cannot generate"),
        ("classes", {"class_weights": [1, 2]}, r"each of its classes \(3\)"),
        ("causal", {"generate": {"num_return_sequences": 2}}, "one sequence per sample"),
        ("causal", {"optimizer": SGD, "weight_decay": 0.1}, "for the default optimizer"),
        ("causal", {"scheduler": print, "warmup_steps": 5}, "for the default scheduler"),
    ],
)
def test_bad_arguments_are_refused(kind, options, words):
    with pytest.raises(ValueError, match=words):
        TransformersTask(tiny(kind), **options)


def test_bad_models_and_batches_are_named():
    with pytest.raises(TypeError, match="from_pretrained"):
        TransformersTask("google-t5/t5-small")
    task, tokens = TransformersTask(tiny("causal"), generate={}), torch.full((2, 3), 2)
    with pytest.raises(TypeError, match="must be a dict"):
        quiet_fitter(max_steps=1).fit(task, [(tokens, tokens)])
    with pytest.raises(ValueError, match='Add "labels"'):
        quiet_fitter(max_steps=1).fit(task, [{"input_ids": tokens}])
    with pytest.raises(ValueError, match="no prompt"):
        task.generate({"input_ids": tokens, "labels": tokens})
