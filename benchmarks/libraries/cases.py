"""The models. Each case imports its own library, so that a process loads only the one that it measures."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from agreement import same_detections, same_values
from torch import nn

Compile = Callable[[Any], Any]


@dataclass(frozen=True)
class Workload:
    call: Callable[..., Any]
    inputs: Callable[..., tuple[Any, ...]]  # It draws the call's arguments for one of the shapes.
    shapes: Sequence[tuple[int, ...]]
    compare: Callable[[Any, Any], float] = same_values
    must_be_native: bool = False  # A method that misses the compiled code would otherwise pass, at eager's speed.
    traces_only_in_first_pass: bool = False


CASES: dict[str, Callable[[Compile], Workload]] = {}

_IMAGES = (2, 64, 64), (3, 48, 80), (1, 96, 64)
_VOLUMES = (2, 16, 16, 16), (3, 16, 24, 8), (1, 24, 16, 32)
_TOKENS = (2, 12), (3, 31), (1, 50)
_GRAPHS = (200, 900), (57, 310), (640, 2500)
_TEXTS = (4, 9), (7, 20), (1, 33)
_VOCABULARY = 256
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCE = "the old harbour town sells fresh bread while tired sailors repair their nets and children watch every ship"


def case(build: Callable[[Compile], Workload]) -> Callable[[Compile], Workload]:
    CASES[build.__name__.replace("_", "-")] = build
    return build


def _images(batch: int, height: int, width: int) -> tuple[torch.Tensor]:
    return (torch.rand(batch, 3, height, width),)


def _image_list(batch: int, height: int, width: int) -> tuple[list[torch.Tensor]]:
    return ([torch.rand(3, height + 8 * at, width) for at in range(batch)],)


def _tokens(batch: int, length: int) -> tuple[torch.Tensor]:
    return (torch.randint(1, _VOCABULARY, (batch, length)),)


def _texts(count: int, longest: int) -> list[str]:
    words = _SENTENCE.split()
    return [" ".join(words[at] for at in torch.randint(len(words), (longest - n,)).tolist()) for n in range(count)]


def _calibrated(model: nn.Module, *inputs: Any) -> nn.Module:
    """Gives the batch norms statistics, as training would. Otherwise a deep network's output ignores its input."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1.0
        nn.init.uniform_(norm.weight, 0.4, 0.8)
        nn.init.uniform_(norm.bias, 0.3, 0.9)  # Mostly positive activations keep rounding errors from growing.
    model(*inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
    return model


@case
def resnet(compile: Compile) -> Workload:
    from torchvision.models import resnet18

    return Workload(compile(_calibrated(resnet18(), *_images(8, 64, 64))), _images, _IMAGES)


@case
def faster_rcnn(compile: Compile) -> Workload:
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as build

    sizes = {"min_size": 128, "max_size": 192, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 30}
    model = _calibrated(build(weights_backbone=None, num_classes=5, **sizes), *_image_list(4, 128, 128))
    return Workload(compile(model), _image_list, [(1, 128, 160), (2, 120, 96), (1, 90, 200)], same_detections)


@case
def ssdlite(compile: Compile) -> Workload:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large as build

    model = build(weights_backbone=None, num_classes=4, topk_candidates=50, detections_per_img=30)
    model = _calibrated(model, *_image_list(8, 240, 240))
    return Workload(compile(model), _image_list, [(1, 240, 320), (2, 200, 180), (1, 300, 260)], same_detections)


@case
def raft(compile: Compile) -> Workload:
    from torchvision.models.optical_flow import raft_small

    model = compile(raft_small().eval())
    return Workload(
        lambda first, second: model(first, second, num_flow_updates=2),
        lambda *shape: _images(*shape) + _images(*shape),
        [(1, 128, 128), (2, 128, 144), (1, 160, 136)],
    )


@case
def timm_vit(compile: Compile) -> Workload:
    import timm

    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=64, dynamic_img_size=True)
    return Workload(compile(model.eval()), _images, _IMAGES)


@case
def diffusers(compile: Compile) -> Workload:
    from diffusers import DDIMScheduler, UNet2DModel

    unet = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    ).eval()
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(3)

    @compile
    def step(sample: torch.Tensor, timestep: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        noise = unet(sample, timestep).sample
        return scheduler.step(noise, timestep, sample).prev_sample, noise

    def denoise(sample: torch.Tensor) -> list[torch.Tensor]:
        noises = []
        for timestep in scheduler.timesteps:
            sample, noise = step(sample, timestep)
            noises.append(noise)
        return [sample, *noises]

    return Workload(denoise, _images, [(2, 16, 16), (3, 8, 24), (1, 32, 20)])


def _graph_network(compile: Compile, first: nn.Module, second: nn.Module) -> Workload:
    from torch_geometric.data import Data

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = first, second

        def forward(self, data: Data) -> torch.Tensor:
            hidden = self.first(data.x, data.edge_index).relu()
            return self.second(hidden, data.edge_index).log_softmax(-1)

    def inputs(nodes: int, edges: int) -> tuple[Data]:
        return (Data(x=torch.randn(nodes, 16), edge_index=torch.randint(nodes, (2, edges))),)

    return Workload(compile(Network().eval()), inputs, _GRAPHS)


@case
def gcn(compile: Compile) -> Workload:
    from torch_geometric.nn import GCNConv

    return _graph_network(compile, GCNConv(16, 32), GCNConv(32, 7))


@case
def gat(compile: Compile) -> Workload:
    from torch_geometric.nn import GATConv

    return _graph_network(compile, GATConv(16, 8, heads=4), GATConv(32, 7))


@case
def x_transformers(compile: Compile) -> Workload:
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=64, depth=2, heads=2, rotary_pos_emb=True)
    model = TransformerWrapper(num_tokens=_VOCABULARY, max_seq_len=64, attn_layers=layers)
    return Workload(compile(model.eval()), _tokens, _TOKENS)


@case
def einops(compile: Compile) -> Workload:
    from einops import einsum, pack, rearrange, reduce, repeat, unpack
    from einops.layers.torch import EinMix, Rearrange, Reduce

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Sequential(
                Reduce("b c (h 2) (w 2) -> b c h w", "max"),
                Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4),
                EinMix("b n c -> b n d", weight_shape="c d", bias_shape="d", c=48, d=64),
            )
            self.token, self.project = nn.Parameter(torch.randn(64)), nn.Linear(64, 192)

        def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            x, shapes = pack([repeat(self.token, "d -> b d", b=images.shape[0]), self.embed(images)], "b * d")
            q, k, v = rearrange(self.project(x), "b n (three h d) -> three b h n d", three=3, h=4)
            weights = einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
            token, patches = unpack(rearrange(weights @ v, "b h n d -> b n (h d)"), shapes, "b * d")
            return token, reduce(patches, "b n d -> b d", "mean")

    return Workload(compile(Network().eval()), _images, _IMAGES)


@case
def kornia_filters(compile: Compile) -> Workload:
    from kornia import color, filters

    steps = filters.GaussianBlur2d((5, 5), (1.5, 1.5)), color.RgbToGrayscale(), filters.Sobel(), filters.Laplacian(3)
    return Workload(compile(nn.Sequential(*steps)), _images, _IMAGES)


@case
def kornia_augmentation(compile: Compile) -> Workload:
    from kornia import augmentation

    # Compiled draws have eager's distribution and not its bits, so each range holds one value.
    model = augmentation.AugmentationSequential(
        augmentation.RandomHorizontalFlip(p=1.0),
        augmentation.RandomRotation((20.0, 20.0), p=1.0),
        augmentation.RandomBrightness((1.1, 1.1), p=1.0),
        augmentation.Normalize(mean=0.5, std=0.25),
        data_keys=["input"],
    )
    return Workload(compile(model), _images, _IMAGES)


def _volumes(batch: int, *sizes: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 1, *sizes),)


@case
def monai_unet(compile: Compile) -> Workload:
    from monai.networks.nets import UNet

    model = UNet(spatial_dims=3, in_channels=1, out_channels=2, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
    return Workload(compile(model.eval()), _volumes, _VOLUMES)


@case
def monai_metatensor(compile: Compile) -> Workload:
    from monai.data import MetaTensor

    unet = monai_unet(compile)

    def inputs(*shape: int) -> tuple[MetaTensor]:
        affine = torch.diag(torch.cat([torch.rand(3) + 0.5, torch.ones(1)]))
        return (MetaTensor(*_volumes(*shape), affine=affine, meta={"scan": int(torch.randint(1000, ()))}),)

    def segment(volume: MetaTensor) -> tuple[Any, ...]:
        result = unet.call(volume)
        return result, getattr(result, "meta", None)

    return Workload(segment, inputs, _VOLUMES)


@case
def monai_swin_unetr(compile: Compile) -> Workload:
    from monai.networks.nets import SwinUNETR

    model = SwinUNETR(in_channels=3, out_channels=2, feature_size=12, depths=(2, 1, 1, 1), spatial_dims=2)
    return Workload(compile(model.eval()), _images, [(2, 64, 64), (3, 64, 96), (1, 96, 64)])


@case
def lightning(compile: Compile) -> Workload:
    from lightning import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 10))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x).mean(1)

        def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], index: int) -> torch.Tensor:
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, batch_size=len(batch[1]))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model = compile(Classifier())
    initial = copy.deepcopy(model.state_dict())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=0, enable_model_summary=False, **quiet)

    def fit_one_epoch(batches: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[Any, ...]:
        model.load_state_dict(initial)  # Otherwise the two sides' rounding errors would add up over the epochs.
        trainer.fit_loop.max_epochs += 1
        with torch.enable_grad():
            trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        return dict(trainer.callback_metrics), {name: x - initial[name] for name, x in model.state_dict().items()}

    def inputs(batch: int, length: int) -> tuple[list[tuple[torch.Tensor, torch.Tensor]]]:
        return ([(torch.randn(batch, length, 32), torch.randint(10, (batch,))) for _ in range(8)],)

    return Workload(fit_one_epoch, inputs, [(16, 12), (9, 31), (32, 5)])


def _llama_with_adapters() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def lora(rank: int) -> LoraConfig:
        # By default an adapter starts as zero, and the result would not show which one ran.
        return LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, eos_token_id=None, pad_token_id=0, **sizes)
    model = get_peft_model(LlamaForCausalLM(config), lora(4), adapter_name="first")
    model.add_adapter("second", lora(8))
    return model.eval()


@case
def peft_forward(compile: Compile) -> Workload:
    model = compile(_llama_with_adapters())
    return Workload(lambda tokens: model(input_ids=tokens).logits, _tokens, _TOKENS)


@case
def peft_generate(compile: Compile) -> Workload:
    model = compile(_llama_with_adapters())
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def generate(tokens: torch.Tensor) -> tuple[Any, ...]:
        output = model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
        return output.sequences, output.logits

    return Workload(generate, _tokens, _TOKENS, must_be_native=True)


@case
def peft_adapters(compile: Compile) -> Workload:
    model = compile(_llama_with_adapters())

    def with_adapter(name: str, tokens: torch.Tensor) -> torch.Tensor:
        model.set_adapter(name)
        return model(input_ids=tokens).logits

    def with_each(tokens: torch.Tensor) -> list[torch.Tensor]:
        return [with_adapter(name, tokens) for name in ("first", "second")]

    return Workload(with_each, _tokens, _TOKENS, must_be_native=True, traces_only_in_first_pass=True)


@case
def sentence_transformer(compile: Compile) -> Workload:
    from sentence_transformers import SentenceTransformer

    model = compile(SentenceTransformer(_ENCODER, device="cpu"))
    return Workload(model.encode, lambda *shape: (_texts(*shape),), _TEXTS, must_be_native=True)


@case
def cross_encoder(compile: Compile) -> Workload:
    from sentence_transformers import CrossEncoder

    # The checkpoint has no classifier, so that is random. A sigmoid would put every score near one half.
    model = compile(CrossEncoder(_ENCODER, num_labels=3, activation_fn=nn.Identity(), device="cpu"))

    def pairs(count: int, longest: int) -> tuple[list[tuple[str, str]]]:
        return (list(zip(_texts(1, 5) * count, _texts(count, longest), strict=True)),)

    return Workload(model.predict, pairs, _TEXTS, must_be_native=True)
