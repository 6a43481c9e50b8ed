"""The PyTorch versions of the methods, for the training episodes of a resolved job. `time_peer.py` runs this.

Every method has the version that its gradients are tested against, here in float32. MT-net and LEO also have versions
written for speed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from network import Episode, Network
from peers import Problem, Step, serve
from references import reference
from workloads import Workload

Job = dict[str, Any]


def tested(job: Job) -> Step:
    ((name, options),) = job["method"].items()
    data, train = job["data"], job["train"]
    shape = (data["channels"], data["image_size"], data["image_size"])
    if job["backbone"]["frozen"]:
        shape, job = (feature_width(job), 1, 1), job | {"backbone": {"mlp": {"layers": 0}}}
    ways, counts = train["ways"], [train["ways"] * train[key] for key in ("shots", "queries")]
    if "batch" in train:
        ways, counts = round(data["glyphs"]["classes"] * data["split"]["fractions"]["train"]), [0, train["batch"]]
    support, query = ((torch.rand(count, *shape), torch.arange(count) % ways) for count in counts)
    method, net = reference(name), Network(job, {}, seen=None, dtype=torch.float)

    def step() -> None:
        for _ in range(train["meta_batch"]):
            method(net, Episode(*support, *query, ways, True, 0, {}), options)[1].backward()

    return step


def feature_width(job: Job) -> int:
    return job["backbone"]["resnet12"]["last_filters"]


class MtNet(Problem):
    """Strided Conv-4 with an averaged last map, and one inner step."""

    def __init__(self, job: Job, channels_last: bool) -> None:
        train, options = job["train"], job["method"]["mtnet"]
        assert options["inner_steps"] == 1 and job["backbone"]["conv4"]["readout"] == "average"
        shape = {key: train[key] for key in ("ways", "shots", "queries")}
        workload = Workload(filters=job["backbone"]["conv4"]["filters"], pool=False, batch=train["meta_batch"], **shape)
        super().__init__(workload, "cpu", channels_last)
        head = torch.randn(workload.ways, workload.filters).mul(0.1).requires_grad_()
        self.adapted = [*self.weights[0:12:3], head, self.weights[-1]]
        self.transforms = [torch.eye(len(layer), requires_grad=True) for layer in self.adapted[:5]]
        self.odds = [torch.zeros(len(layer), requires_grad=True) for layer in self.adapted[:5]]

    def loss(self, p: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        if self.layout == torch.channels_last:
            x = x.to(memory_format=self.layout)
        for i in range(4):
            x = F.conv2d(F.conv2d(x, p[i], None, 2, 1), self.transforms[i][:, :, None, None])
            x = F.relu(F.batch_norm(x, None, None, self.weights[3 * i + 1], self.weights[3 * i + 2], True))
        return F.cross_entropy(F.linear(x.mean((2, 3)), p[4], p[5]) @ self.transforms[4], y)

    def episode_loss(self, p: list[Tensor], support: Tensor, query: Tensor, functional: bool = True) -> Tensor:
        softs = [(odds + torch.rand(len(odds)).logit()).sigmoid() for odds in self.odds]
        masks = [(soft > 0.5) + (soft - soft.detach()) for soft in softs]
        if functional:
            grads = torch.func.grad(self.loss)(p, support, self.support_y)
        else:
            grads = torch.autograd.grad(self.loss(p, support, self.support_y), p, create_graph=True)
        steps = zip(p, grads, [*masks, masks[-1]], strict=True)
        p = [t.addcmul(g, mask.view(-1, *[1] * (t.dim() - 1)), value=-self.w.rate) for t, g, mask in steps]
        return self.loss(p, query, self.query_y)


def mtnet(job: Job, peer: str) -> Step:
    p = MtNet(job, peer == "channels-last")
    if peer == "vmap":
        losses = torch.func.vmap(p.episode_loss, (None, 0, 0), randomness="different")
        return lambda: losses(p.adapted, p.support, p.query).mean().backward()
    return lambda: [p.episode_loss(p.adapted, *e, functional=False).backward() for e in p.episodes()]


def batched_leo(job: Job) -> Step:
    """The whole meta-batch at once, batched by hand."""
    o, width = job["method"]["leo"], feature_width(job)
    batch, ways, shots, queries = (job["train"][key] for key in ("meta_batch", "ways", "shots", "queries"))
    size, count = o["latents"], ways * shots
    shapes = [(width, size), (size, 2 * width)] + [(2 * size, 2 * size)] * 3
    weights = [torch.nn.init.xavier_uniform_(torch.empty(shape)).requires_grad_() for shape in shapes]
    encoder, decoder, *relation = weights
    latent_rates, weight_rates = (torch.full((n,), r, requires_grad=True) for n, r in [(size, 1.0), (width, 1e-3)])
    support, query = (F.normalize(torch.rand(batch, ways * n, width), dim=2) for n in (shots, queries))
    support_y, query_y = (torch.arange(ways).repeat_interleave(n).repeat(batch) for n in (shots, queries))

    def sample(parameters: Tensor, offset: float) -> tuple[Tensor, Tensor, Tensor]:
        mean, logarithm = parameters.chunk(2, -1)
        deviation, noise = (logarithm.exp() - (1 - offset)).clamp_min(1e-10), torch.randn(mean.shape)
        return mean.addcmul(deviation, noise), deviation, noise

    def decode(latents: Tensor) -> Tensor:
        return sample(latents @ decoder, (2 / (ways + width)) ** 0.5)[0]

    def loss(rows: Tensor, heads: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy((F.dropout(rows, o["dropout"]) @ heads.mean(1).mT).flatten(0, 1), y, reduction="sum")

    def descend(value: Tensor, heads: Tensor, rates: Tensor) -> Tensor:
        return value - rates * torch.autograd.grad(loss(support, heads, support_y), value, create_graph=True)[0]

    def step() -> None:
        codes = F.dropout(support, o["dropout"]) @ encoder
        pairs = torch.cat(torch.broadcast_tensors(codes[:, :, None], codes[:, None]), 3)
        relations = ((pairs @ relation[0]).relu() @ relation[1]).relu() @ relation[2]
        classes = relations.view(batch, 1, ways, shots * count, -1).mean(3).expand(-1, shots, -1, -1)
        start, deviation, noise = sample(classes, 0)
        latents, heads = start, decode(start)
        for _ in range(o["latent_steps"]):
            latents = descend(latents, heads, latent_rates)
            heads = decode(latents)
        for _ in range(o["weight_steps"]):
            heads = descend(heads, heads, weight_rates)
        rows = F.normalize(decoder)
        (
            loss(query, heads, query_y) / len(query_y)
            + o["kl"] * ((start.square() - noise.square()) / 2 - deviation.log()).mean()
            + o["encoder_penalty"] * F.mse_loss(start, latents.detach())
            + o["l2"] * sum(weight.square().sum() for weight in weights)
            + o["orthogonality"] * F.mse_loss(rows @ rows.T, torch.eye(size))
        ).backward()

    return step


def build(spec: dict[str, Any]) -> tuple[Step, int]:
    job, peer = spec["job"], spec["peer"]
    step = tested(job) if peer == "reference" else batched_leo(job) if peer == "batched" else mtnet(job, peer)
    return step, job["train"]["meta_batch"]


if __name__ == "__main__":
    serve(build)
