"""Tiny models of the families that users fine-tune, with samples for each. Nothing drops out."""

import torch
import transformers as hf

from tests.checks import seeded

PAD, END, WORDS = 0, 1, 12
_IDS = {"vocab_size": WORDS, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": END}
_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _IDS | _BLOCKS | {"intermediate_size": 16, "initializer_range": 0.3}
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_CALM = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = _IDS | {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
_DECODER |= {"decoder_ffn_dim": 16, "dropout": 0.0, "decoder_start_token_id": END}
_SPEECH = _TEXT | {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "layerdrop": 0.0}
_SPEECH |= {f"{part}_dropout": 0.0 for part in ("hidden", "attention", "activation", "final")}
_SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_WHISPER = {"num_mel_bins": 4, "encoder_layers": 1, "encoder_attention_heads": 2, "init_std": 0.3}
_WHISPER |= {"encoder_ffn_dim": 16, "max_source_positions": 10, "max_target_positions": 20}
_WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}

MODELS = {
    "llama": ("LlamaForCausalLM", _TEXT),
    "shift_labels": ("LlamaForCausalLM", _TEXT),
    "experts": ("MixtralForCausalLM", _GROUPED | {"num_local_experts": 3}),
    "qwen": ("Qwen2ForCausalLM", _GROUPED),
    "gpt2": ("GPT2LMHeadModel", _IDS | _BLOCKS | {"initializer_range": 0.3}),
    "opt": ("OPTForCausalLM", _IDS | _BLOCKS | {"ffn_dim": 16, "init_std": 0.3}),
    "bloom": ("BloomForCausalLM", _IDS | _BLOCKS | {"initializer_range": 0.3}),
    "mamba": ("MambaForCausalLM", _IDS | {"hidden_size": 16, "num_hidden_layers": 1}),
    "bart_decoder": ("BartForCausalLM", _DECODER),
    "trocr_decoder": ("TrOCRForCausalLM", _DECODER),
    "bert": ("BertForMaskedLM", _TEXT | _CALM),
    "t5": ("T5ForConditionalGeneration", _IDS | _T5 | {"decoder_start_token_id": PAD}),
    "whisper": ("WhisperForConditionalGeneration", _DECODER | _WHISPER),
    "ctc_mean": ("Wav2Vec2ForCTC", _SPEECH | {"ctc_loss_reduction": "mean"}),
    "ctc_sum": ("Wav2Vec2ForCTC", _SPEECH | {"initializer_range": 0.02}),
    "vit": (
        "ViTForImageClassification",
        _BLOCKS | _CALM | {"intermediate_size": 16, "image_size": 8, "patch_size": 4},
    ),
}


def tiny(family, seed=0, **settings):
    name, usual = MODELS[family]
    kind = getattr(hf, name)
    return seeded(lambda: kind(kind.config_class(**usual | settings)), seed)


def samples(family, count):
    generator, made = torch.Generator().manual_seed(0), []
    for number in range(count):
        tokens = torch.randint(2, WORDS, (3 + number * 5 % 7,), generator=generator)
        row = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
        if family == "shift_labels":
            row["shift_labels"] = tokens.roll(-1).masked_fill(tokens > 7, -100)
        elif family == "whisper":
            row = {"input_features": torch.randn(4, 20, generator=generator), "labels": tokens}
        elif family.startswith("ctc"):
            row = {"input_values": torch.randn(120, generator=generator), "labels": tokens}
        elif family == "vit":
            pixels = torch.randn(3, 8, 8, generator=generator)
            row = {"pixel_values": pixels, "labels": tokens[0] % 2}
        made.append(row)
    return made


def collate(rows):
    def joined(key):
        values, padding = [row[key] for row in rows], -100 if "labels" in key else PAD
        pad = torch.nn.utils.rnn.pad_sequence
        return pad(values, True, padding) if values[0].dim() else torch.stack(values)

    return {key: joined(key) for key in rows[0]}


def batches(family, count, size, **options):
    return torch.utils.data.DataLoader(samples(family, count), size, collate_fn=collate, **options)
