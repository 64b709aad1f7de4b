"""The files that the recipes in tests/recipes need beside a corpus, and how stock FunASR decodes their chats."""

import json
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# SenseVoiceSmall hard-codes the ids of its tags, so its vocabulary must reach 25,018 pieces.
SENSEVOICE_TAGS = {24884: "zh", 24885: "en", 24993: "Speech", 25004: "NEUTRAL", 25016: "withitn", 25017: "woitn"}


def write_sensevoice_tokenizer(corpus: Path) -> None:
    symbols = [*"0123456789", *(f"<|{SENSEVOICE_TAGS.get(i, i)}|>" for i in range(13, 25018))]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a"]),
        model_prefix=str(corpus / "sensevoice"),
        model_type="char",
        vocab_size=25019,
        user_defined_symbols=symbols,
        add_dummy_prefix=False,
        hard_vocab_limit=False,
        minloglevel=2,
    )


def write_byte_tokenizer(folder: Path, words=()):
    """Write and return a tokenizer in Qwen's format that has a token for each byte, and for each of these words."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, additional_special_tokens=["<|im_start|>"], **special)
    tokenizer.add_tokens(list(words))
    tokenizer.save_pretrained(folder)
    # This short form loads in transformers 4 and 5 alike.
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}))
    return tokenizer


def write_tiny_llm(folder: Path, initializer_range: float = 0.02) -> None:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    tokenizer = write_byte_tokenizer(folder)
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=initializer_range,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    Qwen3ForCausalLM(config).save_pretrained(folder)


def write_chat_manifest(corpus: Path, split: str) -> None:
    with (corpus / f"{split}.jsonl").open() as rows, (corpus / f"{split}_chat.jsonl").open("w") as out:
        for row in map(json.loads, rows):
            messages = [
                {"role": "system", "content": "ASR"},
                {"role": "user", "content": f"Say:<|startofspeech|>!{row['source']}<|endofspeech|>"},
                {"role": "assistant", "content": row["target"]},
            ]
            chat = {"messages": messages, "speech_length": row["source_len"], "text_length": row["target_len"]}
            out.write(json.dumps(chat) + "\n")


def stock_chat_decode(chats, batch_size=1, **options):
    """Decode whole chats with stock Fun-ASR-Nano, whose `generate` takes only audio, and has a prompt of its own."""
    from funasr import AutoModel

    auto = AutoModel(device="cpu", disable_update=True, ncpu=1, **options)
    texts = []
    for first in range(0, len(chats), batch_size):
        batch = chats[first : first + batch_size]
        with torch.no_grad():
            results, _ = auto.model.inference_llm(batch, key=["key"] * len(batch), **auto.kwargs)
        texts += [result["text"] for result in results]
    return texts, auto.model.state_dict()


def add_to(corpus: Path) -> None:
    write_sensevoice_tokenizer(corpus)
    write_tiny_llm(corpus / "llm")
    # That LLM's logits are all below 1. While its head is frozen, no training can lower its loss by much.
    write_tiny_llm(corpus / "sharp_llm", initializer_range=0.2)
    write_chat_manifest(corpus, "train")
    write_chat_manifest(corpus, "val")
    (corpus / "tokens2.txt").write_text("<blank>\n1\n2\n<unk>\n")
