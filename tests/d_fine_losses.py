"""D-FINE's losses as its authors define them, in plain loops over ragged matches. transformers' differ from these."""

from collections import Counter, defaultdict

import torch
import torch.nn.functional as F
from torchvision.ops import box_convert, box_iou


def authors_losses(stock, outputs, labels):
    """Return each kind of loss for the outputs of transformers' model, whose class and box losses of a set are used."""
    from transformers.loss.loss_d_fine import DFineLoss

    config, meta, sums = stock.config, outputs.denoising_meta_values, defaultdict(float)
    criterion, slots = DFineLoss(config), meta["dn_num_split"][0] if meta else 0
    count = max(sum(len(each["boxes"]) for each in labels), 1)

    def decoder_sets(queries):
        logits, boxes = outputs.intermediate_logits[:, :, queries], outputs.intermediate_reference_points[:, :, queries]
        boxes = boxes.maximum(torch.tensor([-torch.inf, -torch.inf, 0, 0]))
        return [{"logits": a, "pred_boxes": b} for a, b in zip(logits.unbind(1), boxes.unbind(1), strict=True)]

    def add(losses):
        for name, value in losses.items():
            sums[name] += getattr(config, f"weight_{name}") * value

    def add_all(queries, sets, own_matches, matches, class_count, box_count):
        for found, own in zip(sets, own_matches, strict=True):
            add(criterion.loss_labels_vfl(found, labels, own, class_count))
            add(criterion.loss_boxes(found, labels, matches, box_count))
        for layer in range(config.decoder_layers):
            boxes = sets[layer + 1]["pred_boxes"]
            add(_bin_losses(stock, outputs, layer, queries, boxes, labels, matches, box_count, roots))

    sets = [
        *decoder_sets(slice(slots, None)),
        {"logits": outputs.enc_topk_logits, "pred_boxes": outputs.enc_topk_bboxes},
    ]
    matches = [criterion.matcher(each, labels) for each in sets]
    union = [_most_frequent(of_image) for of_image in zip(*matches, strict=True)]
    matched = sum(len(queries) for queries, _ in union)
    roots = matched**0.5, (len(labels) * config.num_queries - matched) ** 0.5
    add_all(slice(slots, None), sets, matches, union, count, max(matched, 1))
    if meta:
        sets, sources = decoder_sets(slice(slots)), criterion.get_cdn_matched_indices(meta, labels)
        add_all(slice(slots), sets, [sources] * len(sets), sources, *[count * meta["dn_num_group"]] * 2)
    return sums


def _most_frequent(matches):
    votes = Counter(
        pair for queries, objects in matches for pair in zip(queries.tolist(), objects.tolist(), strict=True)
    )
    chosen = {}
    for query, each in sorted(votes, key=lambda pair: (-votes[pair], pair)):
        chosen.setdefault(query, each)
    return torch.tensor([*chosen], dtype=torch.long), torch.tensor([*chosen.values()], dtype=torch.long)


def _bin_losses(stock, outputs, layer, queries, boxes, labels, matches, count, roots):
    from transformers.loss.loss_d_fine import bbox2distance

    decoder, most = stock.model.decoder, stock.config.max_num_bins
    at = torch.cat([torch.full_like(each[0], image) for image, each in enumerate(matches)])
    at = at, torch.cat([each[0] for each in matches])
    wanted = torch.cat([label["boxes"][each[1]] for label, each in zip(labels, matches, strict=True)])
    wanted, found = (box_convert(each, "cxcywh", "xyxy") for each in (wanted, boxes[at].detach()))
    iou, bins = (
        box_iou(found, wanted).diag(),
        outputs.intermediate_predicted_corners[:, :, queries].unflatten(3, (4, -1)),
    )

    references = outputs.initial_reference_points[:, layer, queries][at]
    place, right, left = bbox2distance(references, wanted, most, decoder.reg_scale, decoder.up)
    sides = bins[:, layer][at].flatten(0, 1)
    entropy = sum(F.cross_entropy(sides, place.long() + n, reduction="none") * w for n, w in enumerate([left, right]))
    losses = {"loss_fgl": (entropy * iou.repeat_interleave(4)).sum() / count, "loss_ddf": torch.zeros(())}
    if layer < stock.config.decoder_layers - 1:
        weights = outputs.intermediate_logits[:, -1, queries].detach().sigmoid().amax(2).index_put(at, iou)
        is_matched = torch.zeros_like(weights, dtype=torch.bool).index_put(at, torch.tensor(True))
        divergence = F.kl_div(
            (bins[:, layer] / 5).log_softmax(3), (bins[:, -1].detach() / 5).softmax(3), reduction="none"
        )
        divergence = 25 * weights * divergence.sum(3).mean(2)
        means = [divergence[each].sum() / each.sum().clamp(min=1) for each in (is_matched, ~is_matched)]
        losses["loss_ddf"] = (means[0] * roots[0] + means[1] * roots[1]) / sum(roots)
    return losses
