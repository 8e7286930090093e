"""Tiny random checkpoints of each family, written by transformers itself."""

import io
import json
import string

import sentencepiece
import tokenizers
import torch
import transformers

WORDS = (
    "one two three red green blue yellow purple orange circle square triangle star on a white "
    "black grey background drawing of in against photo car café"
)
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = TOWER | {"max_position_embeddings": 24, "bos_token_id": None, "eos_token_id": None}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def save(directory, model, *processors, seed=0):
    """Default initialisation leaves biases at zero and norms at one, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = 0.2 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise + ("norm" in name and name.endswith("weight")))
    for part in (model, *processors):
        part.save_pretrained(directory)
    return directory


def siglip(directory, seed=0):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*WORDS.split() * 4, *string.printable.split(), "<unk>"]),
        model_writer=stored,
        vocab_size=140,
        hard_vocab_limit=False,
        character_coverage=1,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(stored.getvalue())
    config = transformers.SiglipConfig(text_config=TEXT | {"vocab_size": 140}, vision_config=VISION)
    return save(
        directory,
        transformers.SiglipModel(config),
        transformers.SiglipTokenizer(str(directory / "spiece.model"), model_max_length=24),
        transformers.SiglipImageProcessorPil(size=SQUARE),
        seed=seed,
    )


def create_gemma_tokenizer():
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trained.train_from_iterator(
        [WORDS, WORDS.title(), string.printable],
        tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=special, show_progress=False),
    )
    model = json.loads(trained.to_str())["model"]
    return transformers.GemmaTokenizer(
        model["vocab"],
        [tuple(each) for each in model["merges"]],
        add_bos_token=False,
        add_eos_token=True,
        padding_side="right",
    )


def siglip2(directory):
    config = transformers.SiglipConfig(text_config=TEXT | {"vocab_size": 300}, vision_config=VISION)
    pixels = transformers.SiglipImageProcessorPil(size=SQUARE, resample=2)
    # Saved as one processor, which nests the image settings in processor_config.json.
    processor = transformers.SiglipProcessor(pixels, create_gemma_tokenizer())
    return save(directory, transformers.SiglipModel(config), processor)


def naflex(directory):
    config = transformers.Siglip2Config(
        text_config=TEXT | {"vocab_size": 300},
        vision_config=TOWER | {"patch_size": 8, "num_patches": 16},
    )
    pixels = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=24)
    return save(directory, transformers.Siglip2Model(config), create_gemma_tokenizer(), pixels)


def clip(directory):
    """Its end token has id 2, which makes transformers pool at the largest id instead."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("r", "e"), ("re", "d</w>"), ("c", "a"), ("ca", "r</w>")]
    tokens = ["<unused>", "<|startoftext|>", "<|endoftext|>", *alphabet]
    tokens += [f"{each}</w>" for each in alphabet] + ["".join(merge) for merge in merges]
    text = TEXT | {"vocab_size": len(tokens), "eos_token_id": 2, "max_position_embeddings": 40}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=16)
    return save(
        directory,
        transformers.CLIPModel(config),
        transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, merges),
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 36}, crop_size=SQUARE),
    )
