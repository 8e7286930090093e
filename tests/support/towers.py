"""Building, running and exporting small dual encoders."""

import string

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from siglip_eval import load_encoder
from siglip_train.models.build import build_model
from siglip_train.models.config import ModelConfig
from tests.support import tiny

CAPTIONS = ["A red circle.", "two blue stars, on a white background", "Green Café", "one " * 70]
_GENERATOR = np.random.default_rng(0)
PICTURES = [
    Image.fromarray(_GENERATOR.integers(0, 256, (*shape, 3), np.uint8))
    for shape in ((40, 40), (30, 90), (64, 48))
]


def build_test_model(directory, seed=0, captions=lambda: [tiny.WORDS, *CAPTIONS], **settings):
    config = ModelConfig.model_validate(settings)
    return build_model(config, seed=seed, work_directory=directory / "work", captions=captions)


def perturb_parameters(model):
    """As training would: new biases and adapters are zero, which hides mistakes."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def create_model_inputs(model):
    pixels = np.stack([model.image_recipe.resize(image) for image in PICTURES])
    return torch.from_numpy(pixels), torch.from_numpy(model.text_recipe.encode(CAPTIONS))


def compute_model_logits(model):
    images, texts, log_scale, bias = model.eval()(*create_model_inputs(model))
    return normalize(images) @ normalize(texts).T * log_scale.exp() + bias


def compute_transformers_logits(directory, model=None, **options):
    processor = transformers.AutoProcessor.from_pretrained(directory)
    if model is None:
        model, report = transformers.AutoModel.from_pretrained(directory, output_loading_info=True)
        assert not any(report.values())
    batch = processor(
        text=CAPTIONS, images=PICTURES, padding="max_length", truncation=True, return_tensors="pt"
    )
    if not (directory / "text_recipe.json").exists():
        # A stock tokenizer makes a mask, which SigLIP was not trained with. An export's makes none.
        del batch["attention_mask"]
    return model(**batch, **options).logits_per_image


def export_test_model(model, directory):
    directory.mkdir()
    model.export(directory, model.state_dict())
    return directory


def assert_scores_alike(model, directory):
    encoder = load_encoder(directory, device="cpu")
    with torch.no_grad():
        images, texts, _, _ = model.eval()(*create_model_inputs(model))
    np.testing.assert_allclose(encoder.encode_images(PICTURES), normalize(images), atol=2e-5)
    np.testing.assert_allclose(encoder.encode_texts(CAPTIONS), normalize(texts), atol=2e-5)


def dinov2(directory):
    config = transformers.Dinov2Config(
        hidden_size=24, num_hidden_layers=2, num_attention_heads=4, image_size=56, patch_size=8
    )
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=tiny.SQUARE)
    return tiny.save(directory, transformers.Dinov2Model(config), processor)


def vit(directory):
    """Saved with a classifier, so its names have a prefix and it has no pooler."""
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**tiny.VISION))
    return tiny.save(directory, model, transformers.ViTImageProcessorPil(size=tiny.SQUARE))


def resnet(directory):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 1])
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    return tiny.save(directory, transformers.ResNetModel(config), processor)


def _word_pieces():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS.split(), *string.punctuation]
    return transformers.BertTokenizer({word: index for index, word in enumerate(words)})


def bert(directory):
    config = transformers.BertConfig(**tiny.TOWER, vocab_size=80, max_position_embeddings=40)
    return tiny.save(directory, transformers.BertModel(config), _word_pieces())


def t5(directory):
    config = transformers.T5Config(
        vocab_size=80, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4
    )
    return tiny.save(directory, transformers.T5ForConditionalGeneration(config), _word_pieces())


def gpt2(directory):
    config = transformers.GPT2Config(
        vocab_size=80,
        n_positions=40,
        n_embd=16,
        n_layer=2,
        n_head=4,
        bos_token_id=2,
        eos_token_id=3,
    )
    return tiny.save(directory, transformers.GPT2LMHeadModel(config), _word_pieces())
