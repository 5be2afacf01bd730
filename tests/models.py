"""A tokenizer and a language model that are small enough to make in a test, saved as the Hub would have them."""

import tokenizers

END = "<|endoftext|>"


def save_tokenizer(folder):
    """One token for each byte, and the end token."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), END]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_model(folder, **options):
    """Its weights are large, so that attending across samples shows in the loss."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_embd": 16, "n_layer": 1, "n_head": 1, "bos_token_id": 256, "eos_token_id": 256}
    config = transformers.GPT2Config(initializer_range=0.5, **sizes, **options)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)
