import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from siglip_eval import InputError
from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.core import file_hashes
from siglip_eval.pack.parity.source_model import load_source_model
from tests.support import towers
from tests.support.checkpoint_helpers import assert_matches_model, load_model, update_json

ATTENTION = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 16}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**ATTENTION, task_type="FEATURE_EXTRACTION"),
    "rslora": lambda: peft.LoraConfig(**ATTENTION, use_rslora=True),
    "dora": lambda: peft.LoraConfig(**ATTENTION, use_dora=True),
    "patterns": lambda: peft.LoraConfig(
        **ATTENTION, rank_pattern={"q_proj": 2}, alpha_pattern={"layers.1.self_attn.v_proj": 3}
    ),
    "modules_to_save": lambda: peft.LoraConfig(**ATTENTION, modules_to_save=["text_model.head"]),
    "bias": lambda: peft.LoraConfig(**ATTENTION, bias="all"),
    "embeddings": lambda: peft.LoraConfig(target_modules=["token_embedding", "patch_embedding"]),
    "trainable_tokens": lambda: peft.LoraConfig(
        **ATTENTION, trainable_token_indices={"token_embedding": [1, 5]}
    ),
    "out_proj": lambda: peft.LoraConfig(target_modules=["out_proj"]),
    "multihead_attention": lambda: peft.LoraConfig(target_modules=["attention"]),
    "pissa": lambda: peft.LoraConfig(**ATTENTION, init_lora_weights="pissa"),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "fc2"], feedforward_modules=["fc2"]),
}


def save_adapter(model, directory, config, **options):
    """Save an adapter with perturbed parameters, and return the unmerged model."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(directory, **({"save_embedding_layers": False} | options))
    return adapted.get_base_model()


@pytest.fixture
def adapter(tiny_model, tmp_path):
    save_adapter(load_model(tiny_model()), tmp_path / "adapter", CONFIGS["lora"]())
    return tmp_path / "adapter"


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("is_beside_base", [True, False])
def test_adapter_equals_the_unmerged_peft_model(tiny_model, tmp_path, method, is_beside_base):
    directory = tmp_path / "adapter"
    if is_beside_base:
        shutil.copytree(tiny_model(), directory)
    expected = save_adapter(load_model(tiny_model()), directory, CONFIGS[method]())
    assert_matches_model(directory, expected)
    checkpoint = open_checkpoint(directory)
    assert_matches_model(directory, load_source_model(checkpoint, checkpoint.read_weights()))


def test_clip_adapter_saved_by_pickle(tiny_model, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "visual_projection"])
    model = save_adapter(load_model(tiny_model("clip")), tmp_path, config, safe_serialization=False)
    assert_matches_model(tmp_path, model)


def test_adapter_that_extends_the_vocabulary(tiny_model, tmp_path):
    model, tokenizer = (
        load_model(tiny_model()),
        transformers.AutoTokenizer.from_pretrained(tiny_model()),
    )
    tokenizer.add_tokens([f"word{index}x" for index in range(141 - len(tokenizer))])
    model.text_model.resize_token_embeddings(141, mean_resizing=False)
    config = peft.LoraConfig(**ATTENTION, modules_to_save=["token_embedding"])
    expected = save_adapter(model, tmp_path, config)
    tokenizer.save_pretrained(tmp_path)
    checkpoint, text = open_checkpoint(tmp_path), f"a {tokenizer.convert_ids_to_tokens(140)}"
    assert 140 in checkpoint.text.encode([text])
    assert_matches_model(tmp_path, expected, [text])
    assert_matches_model(tmp_path, load_source_model(checkpoint, checkpoint.read_weights()), [text])


def test_adapter_and_its_config_enter_the_identity(adapter, tiny_model, monkeypatch):
    monkeypatch.setattr(file_hashes, "_MIN_FILE_AGE_NANOSECONDS", 0)
    rng_state = torch.get_rng_state()
    identities = [
        open_checkpoint(path).get_tower_identity("text") for path in (tiny_model(), adapter)
    ]
    update_json(adapter / "adapter_config.json", lora_alpha=32)
    identities.append(open_checkpoint(adapter).get_tower_identity("text"))
    assert len({identity["weights"] for identity in identities}) == 3
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "peft adapter.*names no base model"),
        ({"base_model_name_or_path": "/absent"}, "peft adapter.*cannot be opened"),
        ({"peft_type": "PROMPT_TUNING"}, "peft_type='PROMPT_TUNING'"),
        ({"peft_type": "UNKNOWN"}, "UNKNOWN"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights='loftq'"),
        ({"use_future_option": True}, "use_future_option"),
        ({"target_modules": ["q_proj"]}, "fit no layer.*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "fc1"]}, "lacks tensors.*fc1"),
        ({"r": 2}, "size mismatch"),
    ],
)
def test_adapter_that_cannot_be_applied_is_rejected(adapter, changes, message):
    update_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=f"(?s){message}"):
        open_checkpoint(adapter).read_weights()


@pytest.mark.parametrize("is_backbone", [False, True])
def test_training_starts_from_the_adapted_weights(adapter, tmp_path, is_backbone):
    tower_settings = {tower: {"backbone": str(adapter)} for tower in ("image", "text")}
    model = towers.build_test_model(
        tmp_path, **(tower_settings if is_backbone else {"checkpoint": str(adapter)})
    )
    exported = open_checkpoint(towers.export_test_model(model, tmp_path / "export"))
    assert not exported.has_adapter
    for key in ("vision_hash", "text_hash"):
        assert exported.metadata[key] == open_checkpoint(adapter).metadata[key]


def test_backbone_with_unapplied_changes_is_rejected(adapter, tmp_path):
    backbone = towers.vit(tmp_path / "vit")
    settings = {"preset": "tiny", "image": {"backbone": str(backbone)}}
    tensors = safetensors.torch.load_file(backbone / "model.safetensors")
    name = next(name for name in tensors if name.endswith(".weight"))
    tensors = {key: tensor.clone() for key, tensor in tensors.items()} | {
        name: tensors[name].char()
    }
    safetensors.torch.save_file(tensors, backbone / "model.safetensors")
    with pytest.raises(InputError, match="is quantized"):
        towers.build_test_model(tmp_path, **settings)
    shutil.copytree(adapter, backbone, dirs_exist_ok=True)
    with pytest.raises(InputError, match="has a peft adapter"):
        towers.build_test_model(tmp_path, **settings)
