import argparse
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from siglip_eval import InputError, load_encoder
from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.checkpoints.formats import open_clip
from tests.support.checkpoint_helpers import (
    assert_matches_model,
    load_model,
    read_state_dict,
    update_json,
    update_tensors,
)

FC1 = "text_model.encoder.layers.0.mlp.fc1"


@pytest.fixture
def directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def get_weights_hash(model):
    return open_checkpoint(model).metadata["weights_hash"]


def add_prefix(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def write_modules(directory, path, *further_types):
    types = ["CLIPModel", *further_types]
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name in types]
    (directory / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        *(
            ("config.json", {"quantization_config": {"quant_method": method}}, method)
            for method in ("bitsandbytes", "fp8", "gptq", "awq", "torchao", "quanto")
        ),
        ("config.json", {"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ("config.json", {"text_config": {"quantization_config": {"bits": 4}}}, "is quantized"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Custom"}}, "auto_map"),
        ("config.json", {"architectures": ["SiglipForImageClassification"]}, "Classification"),
        ("config.json", {"vision_config": {"vision_use_head": False}}, "vision_use_head=False"),
        ("config.json", {"vision_config": {"num_channels": 1}}, "num_channels=1"),
        ("config.json", {"text_config": {"is_causal": True}}, "is_causal=True"),
        ("tokenizer_config.json", {"padding_side": "left"}, "padding_side='left'"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side='left'"),
        ("tokenizer_config.json", {"model_max_length": 16}, "model_max_length=16"),
        ("tokenizer_config.json", {"sp_model_kwargs": {"add_bos": True}}, "sp_model_kwargs"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map"),
        ("preprocessor_config.json", {"image_processor_type": "LevitImageProcessor"}, "Levit"),
        ("preprocessor_config.json", {"size": {"longest_edge": 40}}, "longest_edge"),
        ("preprocessor_config.json", {"do_pad": True, "pad_size": 48}, "pad_size=48"),
        ("adapter_config.json", {"peft_type": "LORA"}, "no adapter_model.safetensors"),
        ("adapter_model.safetensors", {}, "no adapter_config.json"),
    ],
)
def test_unsupported_config_is_rejected_before_weights_are_read(
    directory, file_name, changes, message
):
    (directory / "model.safetensors").write_bytes(b"never read")
    update_json(directory / file_name, **changes)
    with pytest.raises(InputError, match=message):
        open_checkpoint(directory)


def test_keys_that_do_not_change_outputs_keep_the_identity(directory, tiny_model):
    update_json(directory / "config.json", quantization_config=None, task_specific_params={"a": 1})
    update_json(directory / "config.json", text_config_dict={"num_attention_heads": 2})
    update_json(directory / "tokenizer_config.json", model_max_length=10**30, legacy=False)
    update_json(directory / "preprocessor_config.json", do_pad=None, processor_class="Other")
    torch.save({"state": {}}, directory / "optimizer.pt")
    for tower in ("vision", "text"):
        expected = open_checkpoint(tiny_model()).get_tower_identity(tower)
        assert open_checkpoint(directory).get_tower_identity(tower) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{FC1}.weight": torch.ones(48, 32, dtype=torch.int8)}, "quantized.*torch.int8"),
        ({f"{FC1}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)}, "quantized.*float8"),
        ({f"{FC1}.weight": None, f"{FC1}.qweight": torch.ones(4, 48).int()}, "quantized.*qweight"),
        ({f"{FC1}.weight_scale": torch.ones(48)}, "unused tensors.*weight_scale"),
        ({f"{FC1}.lora_A.default.weight": torch.ones(2, 32)}, "unmerged peft layers"),
        ({"visual_projection.weight": torch.ones(32, 32)}, "unused tensors.*visual_projection"),
        ({"vision_model.embeddings.patch_embedding.bias": None}, "lacks.*patch_embedding.bias"),
        ({"logit_bias": None}, "lacks.*logit_bias"),
        ({f"{FC1}.bias": torch.ones(1)}, r"fc1.bias' has shape \(1,\)"),
        ({"text_model.embeddings.position_embedding.weight": torch.ones(30, 32)}, r"\(24, 32\)"),
        ({f"module.{FC1}.bias": torch.ones(48)}, "name the same tensor"),
    ],
)
def test_every_tensor_is_accounted_for(directory, changes, message):
    update_tensors(directory, changes)
    with pytest.raises(InputError, match=f"(?s){message}"):
        load_encoder(directory).encode_texts(["a"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: add_prefix(state, "module."),
        lambda state: add_prefix(state, "module._orig_mod.module."),
        lambda state: {n.replace("_model.", "_model._orig_mod."): t for n, t in state.items()},
        lambda state: {"state_dict": add_prefix(state, "model.clip."), "loss": torch.ones(())},
        lambda state: {"model": {"state_dict": state}, "args": argparse.Namespace(lr=1)},
        lambda state: {"model_state_dict": state, "ema": state, "best": np.float64(0.5)},
        lambda state: {"model": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    ],
)
def test_training_checkpoint_is_unwrapped(directory, tiny_model, wrap):
    torch.save(wrap(read_state_dict(directory)), directory / "epoch_3.pt")
    (directory / "model.safetensors").unlink()
    expected = get_weights_hash(tiny_model())
    assert load_encoder(directory / "epoch_3.pt").describe()["model"]["weights_hash"] == expected
    with pytest.raises(InputError, match=r"but has epoch_3\.pt"):
        get_weights_hash(directory)
    (directory / "epoch_3.pt").rename(directory / "pytorch_model.bin")
    assert get_weights_hash(directory) == expected


def test_ambiguous_training_checkpoint_names_the_choices(directory):
    state = read_state_dict(directory)
    averaged = {name: tensor / 2 for name, tensor in state.items()}
    torch.save({"state_dict": state, "state_dict_ema": averaged}, path := directory / "last.ckpt")
    with pytest.raises(InputError, match=r"\['state_dict'\], checkpoint\['state_dict_ema'\]"):
        get_weights_hash(path)
    for content in ([1, 2], {"epoch": 1}, torch.ones(2)):
        torch.save(content, path)
        with pytest.raises(InputError, match="holds no state dict"):
            get_weights_hash(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("epoch_3.pt", "training checkpoint, and its directory has no config.json"),
        ("model.gguf", ".gguf format is not supported"),
        ("config.json", "Name the directory"),
    ],
)
def test_file_without_a_model_directory_is_explained(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\x80\x02")
    with pytest.raises(InputError, match=message):
        load_encoder(tmp_path / name)


def test_conflicting_weight_files_are_rejected(directory, tiny_model):
    state, path = read_state_dict(directory), directory / "pytorch_model.bin"
    torch.save({name: tensor.half() for name, tensor in state.items()}, path)
    assert get_weights_hash(directory) == get_weights_hash(tiny_model())
    torch.save(read_state_dict(tiny_model(seed=1)), path)
    with pytest.raises(InputError, match=r"different weights in model.safetensors and pytorch_"):
        get_weights_hash(directory)
    assert_matches_model(path, load_model(tiny_model(seed=1)))


def test_transformers_weights_key_selects_the_file(directory, tiny_model):
    shutil.copy(tiny_model(seed=1) / "model.safetensors", directory / "tuned.safetensors")
    update_json(directory / "config.json", transformers_weights="tuned.safetensors")
    assert_matches_model(directory, load_model(directory))


@pytest.mark.parametrize("path", ["0_CLIPModel", ""])
def test_sentence_transformers_encoder_is_found(tiny_model, tmp_path, path):
    root = tmp_path / "saved"
    shutil.copytree(tiny_model(), root / path)
    write_modules(root, path, "Normalize")
    update_json(root / "config_sentence_transformers.json", prompts={"query": "", "other": "x"})
    assert_matches_model(root, load_model(tiny_model()))
    update_json(root / "config_sentence_transformers.json", default_prompt_name="other")
    write_modules(root, path, "Dense")
    with pytest.raises(InputError, match=r"models\.Dense, the prompt other='x'"):
        load_encoder(root)
    write_modules(root, "../saved")
    with pytest.raises(InputError, match="no such subdirectory"):
        load_encoder(root)


def convert_to_open_clip(directory, monkeypatch, text_config):
    """Rewrite a tiny SigLIP with open_clip's tensor names, without its text head."""
    monkeypatch.setitem(open_clip._TIMM_SIZES, "base", (2, 4))
    state, converted = read_state_dict(directory), {}

    def move_layer(source, target):
        converted.update({f"{target}.{k}": state[f"{source}.{k}"] for k in ("weight", "bias")})

    for index in range(2):
        for tower, block, qkv, targets in (
            ("vision", "visual.trunk.blocks", "qkv.", "norm1 norm2 attn.proj mlp.fc1 mlp.fc2"),
            (
                "text",
                "text.transformer.resblocks",
                "in_proj_",
                "ln_1 ln_2 attn.out_proj mlp.c_fc mlp.c_proj",
            ),
        ):
            layer = f"{tower}_model.encoder.layers.{index}"
            sources = ("layer_norm1", "layer_norm2", "self_attn.out_proj", "mlp.fc1", "mlp.fc2")
            for source, target in zip(sources, targets.split(), strict=True):
                move_layer(f"{layer}.{source}", f"{block}.{index}.{target}")
            for kind in ("weight", "bias"):
                parts = [state[f"{layer}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
                converted[f"{block}.{index}.attn.{qkv}{kind}"] = torch.cat(parts)
    for source, target in {
        "embeddings.patch_embedding": "patch_embed.proj",
        "post_layernorm": "norm",
        "head.layernorm": "attn_pool.norm",
        "head.attention.out_proj": "attn_pool.proj",
        "head.mlp.fc1": "attn_pool.mlp.fc1",
        "head.mlp.fc2": "attn_pool.mlp.fc2",
    }.items():
        move_layer(f"vision_model.{source}", f"visual.trunk.{target}")
    move_layer("text_model.final_layer_norm", "text.ln_final")
    for kind in ("weight", "bias"):
        parts = state[f"vision_model.head.attention.in_proj_{kind}"].split([32, 64])
        for name, part in zip(("q", "kv"), parts, strict=True):
            converted[f"visual.trunk.attn_pool.{name}.{kind}"] = part.clone()
    converted |= {
        "visual.trunk.attn_pool.latent": state["vision_model.head.probe"],
        "visual.trunk.pos_embed": state["vision_model.embeddings.position_embedding.weight"][None],
        "text.positional_embedding": state["text_model.embeddings.position_embedding.weight"],
        "text.token_embedding.weight": state["text_model.embeddings.token_embedding.weight"],
        "logit_scale": state["logit_scale"][0],
        "logit_bias": state["logit_bias"][0],
    }
    for name in ("config.json", "model.safetensors", "preprocessor_config.json"):
        (directory / name).unlink()
    vision = {"timm_model_name": "vit_base_patch8_siglip_32", "timm_pool": "map", "image_size": 32}
    text = {"context_length": 24, "vocab_size": 140, "heads": 4, "layers": 2, "pool_type": "last"}
    text |= {"no_causal_mask": True, "norm_kwargs": {"eps": 1e-6}}
    update_json(
        directory / "open_clip_config.json",
        model_cfg={"vision_cfg": vision | {"timm_proj": "none"}, "text_cfg": text | text_config},
        preprocess_cfg={"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"},
    )
    return converted


@pytest.mark.parametrize("projection_type", ["none", "linear"])
def test_open_clip_text_head_without_projection_or_bias(directory, monkeypatch, projection_type):
    model = load_model(directory)
    tensors = convert_to_open_clip(directory, monkeypatch, {"proj_type": projection_type})
    if projection_type == "none":
        model.text_model.head = torch.nn.Identity()
    else:
        model.text_model.head.bias = None
        tensors["text.text_projection"] = model.text_model.head.weight.detach().T.contiguous()
    safetensors.torch.save_file(tensors, directory / "open_clip_model.safetensors")
    assert_matches_model(directory, model)
    torch.save({"epoch": 1, "state_dict": add_prefix(tensors, "module.")}, directory / "epoch.pt")
    assert_matches_model(directory / "epoch.pt", model)


@pytest.mark.parametrize(
    "text_config",
    [{"use_pad_mask": True}, {"proj_type": "mlp"}, {"tokenizer_kwargs": {"strip_sep_token": True}}],
)
def test_unsupported_open_clip_key_is_named(directory, monkeypatch, text_config):
    convert_to_open_clip(directory, monkeypatch, text_config)
    with pytest.raises(InputError, match=f"text_cfg.{next(iter(text_config))}="):
        open_checkpoint(directory)
