"""Intersection over union of boxes given as (x, y, width, height)."""

import torch


def box_area(boxes):
    return boxes[:, 2] * boxes[:, 3]


def _overlap(first, second):
    low = torch.max(first[:, None, :2], second[:, :2])
    high = torch.min(first[:, None, :2] + first[:, None, 2:], second[:, :2] + second[:, 2:])
    sides = (high - low).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def box_iou(first, second):
    inter = _overlap(first, second)
    union = box_area(first)[:, None] + box_area(second) - inter
    return inter / union
