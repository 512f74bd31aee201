"""The point v rotated by the axis-angle vector w."""

import torch


def bad(w, v):
    theta_sq = torch.sum(w * w)
    theta = torch.sqrt(theta_sq)
    axis = w / theta
    side = torch.linalg.cross(axis, v)
    inward = torch.linalg.cross(axis, side)
    rotated = v + torch.sin(theta) * side + (1 - torch.cos(theta)) * inward
    linear = v + torch.linalg.cross(w, v)
    return torch.where(theta_sq > 0, rotated, linear)


def good(w, v):
    theta_sq = torch.sum(w * w)
    small = theta_sq < 1
    t = torch.where(small, theta_sq, 0.0)
    a_near = b_near = torch.ones_like(t)
    for n in range(18, 0, -2):
        a_near = 1 - a_near * t / (n * (n + 1))
        b_near = 1 - b_near * t / ((n + 1) * (n + 2))
    theta = torch.sqrt(torch.where(small, 1.0, theta_sq))
    a = torch.where(small, a_near, torch.sin(theta) / theta)
    b = torch.where(small, b_near / 2, 2 * (torch.sin(theta / 2) / theta) ** 2)
    side = torch.linalg.cross(w, v)
    return v + a * side + b * torch.linalg.cross(w, side)
