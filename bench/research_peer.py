"""PyTorch on the research workloads: channels-last, with its data on the device, and a fused Adam."""

from collections.abc import Callable
from itertools import pairwise

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from peers import Step
from research_workloads import CROP, MAML_RATE, MAML_STEPS, TRAINING_CLASSES, WAYS, ResearchWorkload

IMAGE_COUNT = 2000


def build_normalised_convolution(inputs: int, outputs: int, side: int, tracks_statistics: bool) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, track_running_stats=tracks_statistics))


class ResidualStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, tracks_statistics: bool) -> None:
        super().__init__()
        shapes = [(inputs, 3), (outputs, 3), (outputs, 3), (inputs, 1)]
        self.blocks = nn.ModuleList(
            build_normalised_convolution(width, outputs, side, tracks_statistics) for width, side in shapes
        )

    def forward(self, maps: Tensor) -> Tensor:
        first, second, third, shortcut = self.blocks
        return F.max_pool2d((third(second(first(maps).relu()).relu()) + shortcut(maps)).relu(), 2)


def build_backbone(workload: ResearchWorkload) -> nn.Module:
    layers: list[nn.Module] = []
    match workload.backbone:
        case "conv4":
            for inputs in [3, 64, 64, 64]:
                layers += [build_normalised_convolution(inputs, 64, 3, True), nn.ReLU(), nn.MaxPool2d(2)]
        case "resnet12":
            # vmap cannot update running statistics.
            widths = [3, 64, workload.width // 4, workload.width // 2, workload.width]
            layers += [ResidualStage(*pair, workload.method != "maml") for pair in pairwise(widths)]
            layers.append(nn.AdaptiveAvgPool2d(1))
        case "resnet50":
            layers.append(timm.create_model("resnet50", num_classes=0))
        case _:
            layers.append(timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=workload.side))
    return nn.Sequential(*layers, nn.Flatten())


def create_sampler(workload: ResearchWorkload, count: int, device: str) -> Callable[[], Tensor]:
    """Returns a function that draws `count` images from stored bytes, with any crops and flips in the same gather."""
    margin = 2 * CROP if workload.augmented else 0
    stored = torch.randint(256, (IMAGE_COUNT, workload.side + margin, workload.side + margin, 3), device=device).byte()
    positions = torch.arange(workload.side, device=device)

    def draw_images() -> Tensor:
        chosen = torch.randint(IMAGE_COUNT, (count,), device=device)
        if workload.augmented:
            rows, columns = torch.randint(margin + 1, (2, count, 1), device=device) + positions
            is_flipped = torch.randint(2, (count, 1), device=device).bool()
            columns = torch.where(is_flipped, columns.flip(1), columns)
            images = stored[chosen.view(-1, 1, 1), rows.unsqueeze(2), columns.unsqueeze(1)]
        else:
            images = stored[chosen]
        return images.div(255).permute(0, 3, 1, 2)

    return draw_images


def create_objective(workload: ResearchWorkload, device: str) -> tuple[nn.Module, int, Callable[[Tensor], Tensor]]:
    """Returns the model, the images in an update, and the function from those images to the loss or the features."""
    model = build_backbone(workload)
    if outputs := {"supervised": TRAINING_CLASSES, "maml": WAYS}.get(workload.method):
        model = nn.Sequential(model, nn.Linear(workload.width, outputs))
    model = model.to(device)
    # vmap turns MAML's convolutions into grouped ones, which need contiguous kernels.
    if workload.method != "maml":
        model = model.to(memory_format=torch.channels_last)
    support_labels, query_labels = (
        torch.arange(WAYS, device=device).repeat_interleave(count) for count in (workload.shots, workload.queries)
    )
    sizes = [len(support_labels), len(query_labels)]
    batch_labels = torch.randint(TRAINING_CLASSES, (workload.batch,), device=device)

    def compute_protonet_loss(images: Tensor) -> Tensor:
        support, query = model(images).float().split(sizes)
        prototypes = support.unflatten(0, (WAYS, -1)).mean(1)
        return F.cross_entropy(-(query.unsqueeze(1) - prototypes).square().sum(2), query_labels)

    def compute_loss(weights: dict[str, Tensor], images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, weights, images), labels)

    def compute_adapted_loss(images: Tensor) -> Tensor:
        support, query = images.split(sizes)
        weights: dict[str, Tensor] = dict(model.named_parameters())
        for _ in range(MAML_STEPS):
            gradients = grad(compute_loss)(weights, support, support_labels)
            weights = {name: weights[name].sub(gradient, alpha=MAML_RATE) for name, gradient in gradients.items()}
        return compute_loss(weights, query, query_labels)

    def compute_maml_loss(images: Tensor) -> Tensor:
        return vmap(compute_adapted_loss)(images.contiguous().unflatten(0, (workload.meta_batch, -1))).mean()

    match workload.method:
        case "protonet":
            return model, sum(sizes), compute_protonet_loss
        case "maml":
            return model, workload.meta_batch * sum(sizes), compute_maml_loss
        case "supervised":
            return model, workload.batch, lambda images: F.cross_entropy(model(images), batch_labels)
        case _:
            return model.eval().requires_grad_(False), workload.batch, model


def create_step(workload: ResearchWorkload, device: str, is_compiled: bool) -> Step:
    """Returns one update, or the embedding of one batch."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model, image_count, objective = create_objective(workload, device)
    draw_images = create_sampler(workload, image_count, device)
    if is_compiled:
        torch.compiler.reset()
        objective = torch.compile(objective)

    def run_forward() -> Tensor:
        return objective(draw_images())

    if workload.method == "embed":
        return run_forward
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=device == "cuda")

    def run_update() -> None:
        optimizer.zero_grad()
        run_forward().backward()
        optimizer.step()

    return run_update
