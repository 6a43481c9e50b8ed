"""The workloads of current few-shot papers, and the kshot job for each."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file

WAYS = 5
CROP = 4
TRAINING_CLASSES = 64
MAML_STEPS = 5
MAML_RATE = 0.01
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class ResearchWorkload:
    method: str  # protonet, supervised, maml or embed
    backbone: str  # conv4, resnet12, resnet50 or dinov2
    side: int
    shots: int = 5
    queries: int = 15
    meta_batch: int = 1
    batch: int = 128  # images, in supervised training and embedding
    width: int = 640  # of ResNet-12's last stage
    augmented: bool = False

    def build_job(self, models: Path) -> dict[str, Any]:
        """`models` is the directory of `write_models`."""
        pretrained = {"path": str(models / self.backbone)}
        data = {"source": "glyphs", "image_size": self.side}
        if self.method == "embed":
            return {"data": data | {"glyphs": {"classes": 400}}, "embed": pretrained}

        backbones: dict[str, object] = {
            "conv4": {"conv4": {"filters": 64, "readout": "flatten"}},
            "resnet12": {"resnet12": {"filters": 64, "last_filters": self.width}},
            "dinov2": {"pretrained": pretrained, "frozen": False},
        }
        methods: dict[str, object] = {
            "protonet": {"protonet": {}},
            "supervised": {"centroid": {}},
            "maml": {"maml": {"inner_steps": MAML_STEPS, "inner_rate": MAML_RATE}},
        }
        train: dict[str, object] = {"updates": 10**9, "meta_batch": self.meta_batch, "rate": 1e-4}
        if self.method == "supervised":
            train["batch"] = self.batch
        if self.augmented:
            train["augment"] = {"crop": CROP, "flip": True}
        return {
            "normalization": "transductive",
            "data": data | {"channels": 3, "glyphs": {"classes": round(TRAINING_CLASSES / 0.6)}},
            "episodes": {"ways": WAYS, "shots": self.shots, "queries": self.queries},
            "backbone": backbones[self.backbone],
            "method": methods[self.method],
            "train": train,
            "eval": {"every": 0, "episodes": 2},
        }


RESEARCH_WORKLOADS = {
    "protonet-conv4-84": ResearchWorkload("protonet", "conv4", 84, augmented=True),
    "protonet-resnet12-32": ResearchWorkload("protonet", "resnet12", 32, augmented=True),
    "protonet-resnet12-84": ResearchWorkload("protonet", "resnet12", 84, augmented=True),
    "pretrain-resnet12-32": ResearchWorkload("supervised", "resnet12", 32, augmented=True),
    "maml-resnet12-32": ResearchWorkload("maml", "resnet12", 32, shots=1, meta_batch=4, width=512),
    "protonet-dinov2-224": ResearchWorkload("protonet", "dinov2", 224, queries=5),
    "embed-dinov2-224": ResearchWorkload("embed", "dinov2", 224),
    "embed-resnet50-224": ResearchWorkload("embed", "resnet50", 224),
}


def write_models(directory: Path) -> None:
    """Writes ResNet-50 and DINOv2-small with random weights in the hub's layout, as a GPU node may be offline."""
    torch.manual_seed(0)
    processor = {"input_size": [3, 224, 224], "crop_pct": 1.0, "mean": MEAN, "std": DEVIATION}
    files = {"config.json": {"architecture": "resnet50", "pretrained_cfg": processor}}
    write_model(directory / "resnet50", timm.create_model("resnet50", zero_init_last=False).state_dict(), files)
    write_dinov2(directory / "dinov2", width=384, depth=12, side=224)


def write_dinov2(directory: Path, width: int, depth: int, side: int) -> None:
    patch, grid = 14, 37
    shapes = {
        "embeddings.cls_token": [1, 1, width],
        "embeddings.position_embeddings": [1, 1 + grid * grid, width],
        "embeddings.patch_embeddings.projection.weight": [width, 3, patch, patch],
        "embeddings.patch_embeddings.projection.bias": [width],
    }
    modules = {"layernorm": [width]}
    for index in range(depth):
        layer = {"norm1": [width], "norm2": [width], "mlp.fc1": [4 * width, width], "mlp.fc2": [width, 4 * width]}
        for name in ["attention.query", "attention.key", "attention.value", "output.dense"]:
            layer[f"attention.{name}"] = [width, width]
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"encoder.layer.{index}.layer_scale{number}.lambda1": [width] for number in (1, 2)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and not name.endswith("bias")
        tensors[name] = 0.03 * torch.randn(shape) + float(is_gain)

    config = {"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": False, "hidden_size": width}
    config |= {"mlp_ratio": 4, "num_hidden_layers": depth, "num_attention_heads": width // 64}
    config |= {"patch_size": patch, "image_size": patch * grid, "layer_norm_eps": 1e-6}
    processor = {"crop_size": {"height": side}, "size": {"shortest_edge": side}}
    statistics = {"image_mean": MEAN, "image_std": DEVIATION}
    write_model(directory, tensors, {"config.json": config, "preprocessor_config.json": processor | statistics})


def write_model(directory: Path, tensors: dict[str, torch.Tensor], files: dict[str, Any]) -> None:
    directory.mkdir(parents=True)
    save_file(tensors, directory / "model.safetensors")
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
