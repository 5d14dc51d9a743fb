"""Small models of transformers, and transformers as an oracle that sees the same canvas and noise."""

import copy
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, clip_boxes_to_image

import tpu_detection
from tests.d_fine_losses import authors_losses
from tests.detectors import drawn
from tpu_detection.models.detr import sets
from tpu_detection.models.detr.denoising import DRAWS
from tpu_detection.models.detr.mask_points import Lattice
from tpu_detection.models.detr.stock_classes import auto_class, model_type_of
from tpu_detection.ops.hungarian import Matches, hungarian_match
from tpu_detection.ops.replacing import Replacing

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_HGNET = {"model_type": "hgnet_v2", "stem_channels": [3, 8, 8], "hidden_sizes": [8, 8, 16, 16], "out_indices": [3, 4]}
_HGNET |= {"stage_in_channels": [8, 8, 8, 16], "stage_mid_channels": [8] * 4, "stage_out_channels": [8, 8, 16, 16]}
_HGNET |= {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4, "use_learnable_affine_block": True}
_VIT = {"model_type": "rf_detr_dinov2", "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_VIT |= {"image_size": 64, "patch_size": 16, "num_windows": 2, "out_indices": [1, 2]}
_DECODER = {"d_model": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "num_queries": 10, "dropout": 0.0}
_BOTH = _DECODER | {
    "encoder_layers": 1,
    "encoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_HYBRID = _BOTH | {"encoder_hidden_dim": 16, "encoder_in_channels": [16, 16], "decoder_in_channels": [16, 16]}
_HYBRID |= {"feat_strides": [16, 32], "encode_proj_layers": [1], "num_feature_levels": 2, "num_denoising": 7}
ARCHITECTURES = {
    "detr": _BOTH | {"backbone_config": _RESNET | {"model_type": "resnet", "out_indices": [4]}, "auxiliary_loss": True},
    "rt_detr_v2": _HYBRID
    | {"backbone_config": _RESNET | {"model_type": "rt_detr_resnet", "out_indices": [3, 4]}, "decoder_n_levels": 2},
    "d_fine": _HYBRID | {"backbone_config": _HGNET, "decoder_n_points": [3, 2], "depth_mult": 0.34, "max_num_bins": 8},
    "rf_detr": _DECODER
    | {"backbone_config": _VIT, "group_detr": 2, "c2f_num_blocks": 1}
    | {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 4, "decoder_n_points": 2},
}
ARCHITECTURES["rf_detr_seg"] = ARCHITECTURES["rf_detr"] | {"intermediate_size": 16}
_SIZES = {"detr": {"shortest_edge": 128, "longest_edge": 160}, "rf_detr": {"height": 96, "width": 96}}


def stock_detr(name, classes=("cat", "dog"), **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings = ARCHITECTURES[name] | {"id2label": dict(enumerate(classes))} | settings
    settings["backbone_config"] = transformers.AutoConfig.for_model(**settings["backbone_config"])
    model = auto_class(name).from_config(transformers.AutoConfig.for_model(model_type_of(name), **settings))
    enlivened(model)
    with calibrating(model):
        model(torch.stack(drawn([(96, 96)] * 4, [3] * 4)[0]))
    return model.train()


def stock_processor(name, **settings):
    transformers = pytest.importorskip("transformers")
    kind = {"detr": "Detr", "rf_detr": "RfDetr"}.get(name := model_type_of(name), "RTDetr")
    size = _SIZES.get(name, {"height": 96, "width": 128})
    return getattr(transformers, f"{kind}ImageProcessor")(**{"size": size} | settings)


@torch.no_grad()
def enlivened(model):
    """Give the model random weights. transformers starts many at zero, so queries tie and most gradients vanish."""
    for name, weight in model.named_parameters():
        is_small = re.search(r"bbox.*layers\.2|reference_point_embed|sampling_offsets", name)
        if weight.dim() > 1:
            gain = 0.3 if is_small else 1.4 if weight.dim() == 4 else 1
            gain /= 20 if "query_features_proj" in name else 1  # Mask logits are sums over all channels.
            weight.normal_(std=1 if re.search(r"query_(feat\.|position)", name) else gain / weight[0].numel() ** 0.5)
        elif not name.endswith(("decoder.up", "reg_scale")):
            weight.add_(torch.randn_like(weight) / 10).requires_grad_()
        weight.requires_grad_(not name.endswith(("decoder.up", "reg_scale")))
    return model


@contextmanager
def calibrating(model):
    """Set each norm's statistics from its input. Otherwise biases drown the image, and rounding decides gradients."""

    def measure(norm, inputs):
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.01)
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))

    with ExitStack() as stack, torch.no_grad():
        for layer in model.eval().modules():
            if hasattr(layer, "running_mean"):
                stack.enter_context(layer.register_forward_pre_hook(measure))
        yield


def same_noise(rows, count, device):
    return torch.rand(rows, count, generator=torch.Generator().manual_seed(0)).to(device)


def same_shifts(rows, count, device):
    """Give all images the same points, as transformers' matching of masks does."""
    return same_noise(1, count, "cpu").repeat(rows, 1).to(device)


def small_detr(name, classes=3, **settings):
    stock = stock_detr(name, [f"class {label}" for label in range(1, classes)], **settings)
    return repeatable(tpu_detection.from_transformers(stock, stock_processor(name)))


def repeatable(model):
    model.object_slots, model.draw_noise = 8, same_shifts if model.outputs.masks else same_noise
    return model


def term_norms(model, *batch):
    """Return, for each scalar weight of D-FINE's backbone, the norm of the terms that its gradient sums.

    There is a term for each element of a feature map, and before a batch norm they cancel completely. So the rounding
    error of the sum is in proportion to this norm, and not to the sum itself.
    """
    names, norms = [name for name, _ in model.named_parameters() if name.endswith(".lab.scale")], {}

    def watch(path, _, inputs, output):
        def measure(gradient):
            norms.update({f"{path}.scale": (gradient * inputs[0].detach()).norm(), f"{path}.bias": gradient.norm()})

        output.register_hook(measure)

    if names:
        model = copy.deepcopy(model).train()
        for path in (name.removesuffix(".scale") for name in names):
            model.get_submodule(path).register_forward_hook(partial(watch, path))
        sum(model(*batch).values()).backward()
    return norms


class Choices(NamedTuple):
    """The proposals and matches of one float32 pass."""

    cells: Tensor
    """The cells that became queries. DETR itself chooses none."""
    objects: Tensor
    """Each query's object, or -1."""
    costs: Tensor

    def excess_cost(self, objects):
        """Return how much more the matching `objects` costs than the best one, as a share of the latter's costs."""
        own, best = (
            self.costs.gather(-2, each.long().clamp(min=0).unsqueeze(-2)).squeeze(-2) * (each >= 0)
            for each in (objects, self.objects)
        )
        return (own.sum() - best.sum()).abs() / best.abs().sum()


class Steering:
    """Makes a DETR use the `Choices` of a float32 pass, and keeps the matches that it would have made itself.

    bf16 flips a near tie in over half of all batches, and the gradients of another matching cannot be compared.
    The choices are buffers of the model, so that one compiled program serves every batch.
    """

    def __init__(self, model, like):
        self.model = model
        model.register_buffer("is_steered", torch.zeros(1, dtype=torch.bool))
        for name, value in [
            ("given_cells", like.cells),
            ("given_objects", like.objects),
            ("own_objects", like.objects),
        ]:
            model.register_buffer(name, value.clone())
        best_cells, own_losses = model.best_cells, model.losses

        def match(costs, valid):
            own = _objects_of(hungarian_match(costs, valid))
            model.own_objects.copy_(own)
            objects = torch.where(model.is_steered, model.given_objects, own)
            return Matches(objects.clamp(min=0), objects >= 0)

        def losses(*batch):
            with mock.patch.object(sets, "hungarian_match", match):
                return own_losses(*batch)

        model.best_cells = lambda scores: torch.where(model.is_steered, model.given_cells, best_cells(scores))
        model.losses = losses

    def follow(self, choices):
        self.model.is_steered.copy_(torch.ones(1, dtype=torch.bool))
        self.model.given_cells.copy_(choices.cells)
        self.model.given_objects.copy_(choices.objects)


@torch.no_grad()
def choices_of(model, *batch):
    """Run a training pass on the CPU in float32, and return what it chose."""
    with (
        mock.patch.object(sets, "hungarian_match", wraps=hungarian_match) as match,
        mock.patch.object(model, "best_cells", wraps=model.best_cells) as propose,
    ):
        model.train()(*batch)
    ((costs, valid),) = (call.args for call in match.call_args_list)
    cells = model.best_cells(*propose.call_args.args) if propose.called else torch.zeros(1, dtype=torch.int32)
    return Choices(cells, _objects_of(hungarian_match(costs, valid)), costs)


def _objects_of(matches):
    return torch.where(matches.matched, matches.objects, -1)


class Oracle(nn.Module):
    """A transformers model behind torchvision's lists. Its parameters have the names that `ours` gives them."""

    def __init__(self, ours, stock=None):
        super().__init__()
        self.stock, self.pad, self.inputs = stock or tpu_detection.to_transformers(ours), ours.pad, ours.inputs
        self.has_masks = ours.outputs.masks

    def named_parameters(self, *arguments, **options):
        weights = self.stock.named_parameters(*arguments, **options)
        return [(re.sub(r"^(model\.)+", "", name), each) for name, each in weights]

    def forward(self, images, targets=None):
        (pixels, sizes), padded = self.pad(images, targets)
        mask = torch.zeros_like(pixels[:, 0], dtype=torch.long)
        for each, (height, width) in zip(mask, sizes, strict=True):
            each[:height, :width] = 1
        mean, std = (torch.tensor(each)[:, None, None] for each in (self.inputs.mean, self.inputs.std))
        inputs = {"pixel_values": (pixels - mean) / std * mask[:, None]}
        if self.stock.config.model_type == "detr":  # Only DETR gets a mask, and its boxes are relative to the image.
            inputs["pixel_mask"], frames = mask, sizes
        else:
            frames = torch.tensor(pixels.shape[2:]).expand_as(sizes)
        if targets is None:
            originals = torch.tensor([each.shape[1:] for each in images])
            return self._detections(self.stock(**inputs), frames / sizes * originals, originals.tolist())
        labels = [
            {
                "boxes": box_convert(boxes[valid], "xyxy", "cxcywh") / frame.flip(0).repeat(2),
                "class_labels": classes[valid].long() - 1,
            }
            for boxes, valid, classes, frame in zip(*padded[:3], frames, strict=True)
        ]
        if self.has_masks:
            for each, masks, valid in zip(labels, padded.masks, padded.valid, strict=True):
                each["masks"] = masks[valid] / 255
            with Replacing(_sampling(self.stock.config, pixels.shape[2:], padded.valid.any())):
                return self._by_kind(self.stock(**inputs, labels=labels))
        slots = 2 * max(getattr(self.stock.config, "num_denoising", 0), padded.valid.shape[1])
        with Replacing(_drawing(same_noise(len(images), slots * DRAWS, "cpu").unflatten(1, (-1, DRAWS)))):
            outputs = self.stock(**inputs, labels=labels)
        is_d_fine = self.stock.config.model_type == "d_fine" and self.stock.config.auxiliary_loss
        return authors_losses(self.stock, outputs, labels) if is_d_fine else self._by_kind(outputs)

    def _detections(self, outputs, frames, sizes):
        found = stock_processor(self.stock.config.model_type).post_process_object_detection(outputs, 0.0, frames)
        if self.has_masks:  # transformers' own post-processing returns only their pixels, and no boxes.
            logits = outputs.logits.flatten(1)
            queries = logits.topk(len(found[0]["scores"])).indices // outputs.logits.shape[2]
            for each, masks, own, frame, size in zip(found, outputs.pred_masks, queries, frames, sizes, strict=True):
                whole = F.interpolate(masks[own, None], frame.round().long().tolist(), mode="bilinear")
                each["masks"] = whole[..., : size[0], : size[1]].sigmoid()
        for each, size in zip(found, sizes, strict=True):
            order = each["scores"].argsort(descending=True, stable=True)
            each |= {"boxes": clip_boxes_to_image(each["boxes"], size), "labels": each["labels"] + 1}
            each |= {key: value[order] for key, value in each.items()}
        return found

    def _by_kind(self, outputs):
        config, sums = self.stock.config, defaultdict(float)
        for name, value in outputs.loss_dict.items():
            is_unweighted = self.has_masks and not config.auxiliary_loss and name.endswith("_enc")
            if (kind := re.match("loss_((mask_)?[a-z]+)", name)) and not is_unweighted:
                # RT-DETR's and D-FINE's are weighted already. Without objects, a mask loss is an empty tensor.
                factor = getattr(config, f"{kind[1].replace('mask_ce', 'mask_class')}_loss_coefficient", 1)
                sums[kind[0]] += value.sum() * factor
        if outputs.loss.numel():
            torch.testing.assert_close(sum(sums.values()), outputs.loss)
        return sums


def _drawing(noise):
    """Return stand-ins for transformers' random draws: for the classes, [B, slots], and the boxes, [B, slots, 4]."""

    def fractions(like, **_):
        return noise[:, : like.shape[1], 0 if like.dim() == 2 else slice(6, 10)]

    def integers(like, _, high, dtype=torch.float32):
        return (noise[:, : like.shape[1], 1 if like.dim() == 2 else slice(2, 6)] * high).floor().to(dtype)

    return {torch.rand_like: fractions, torch.randint_like: integers}


def _sampling(config, canvas, has_objects):
    """Return stand-ins that make transformers sample masks at our points, and at the border as the authors do."""
    height, width = (side // config.mask_downsample_ratio for side in canvas)
    layers = config.decoder_layers + 1 if config.auxiliary_loss else 1
    shifts = same_shifts(1, layers * 6, "cpu").view(layers, 3, 2)[:, : 3 if has_objects else 1]
    # transformers takes the last layer first, and the encoder last, even where it gives that no weight.
    order = [layers - 2, *range(layers - 2), layers - 1] if config.auxiliary_loss else [0, 0]
    draws = ((kind, shift) for layer in order for kind, shift in enumerate(shifts[layer]))

    def points(masks, count, _, **__):
        kind, shift = next(draws)
        count = count if kind else height * width // config.mask_point_sample_ratio  # Its matching miscounts.
        rows, columns, _ = Lattice.of(count, shift)
        return torch.cartesian_prod(rows, columns).flip(1)[:count].expand(masks, -1, -1)

    def sample(maps, grid, **options):
        is_mask = maps.shape[1] == 1  # Attention samples several channels.
        return F.grid_sample(maps, grid, **options | ({"padding_mode": "border"} if is_mask else {}))

    return {torch.rand: points, F.grid_sample: sample}
