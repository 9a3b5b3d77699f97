"""The losses as the paper states them: one image, one cell at a time."""

import torch
import torch.nn.functional as F


def delta(a, b, discrepancy):
    return (a - b).abs().mean() if discrepancy == "l1" else 1 - a @ b / (a.norm() * b.norm())


def aggregate(pairs):
    return sum(weight * value for weight, value in pairs) / (sum(weight for weight, _ in pairs) + 1e-6)


def cells(z):
    return [(row, column) for row in range(z.shape[1]) for column in range(z.shape[2])]


def sequence(z, weights):
    return [z[:, r, c] for r, c in cells(z)], [weights[r, c] for r, c in cells(z)]


def differencing(z, weights, discrepancy):
    x, w = sequence(z, weights)
    first = [(w[i + 1], delta(x[i + 1], x[i], discrepancy)) for i in range(len(x) - 1)]
    second = [(w[i], (x[i + 1] - 2 * x[i] + x[i - 1]).abs().mean()) for i in range(1, len(x) - 1)]
    return {"first": aggregate(first), "second": aggregate(second)}


def axial_differencing(z, weights, discrepancy):
    first, second = [], []
    for x, w in [
        *zip(z.permute(1, 2, 0), weights, strict=True),
        *zip(z.permute(2, 1, 0), weights.T, strict=True),
    ]:
        first += [(w[i + 1], delta(x[i + 1], x[i], discrepancy)) for i in range(len(x) - 1)]
        second += [(w[i], (x[i + 1] - 2 * x[i] + x[i - 1]).abs().mean()) for i in range(1, len(x) - 1)]
    return {"first": aggregate(first), "second": aggregate(second)}


def predict(predictor, z, row, column):
    kernel, hidden = predictor.context.weight, predictor.context.bias
    for i, j in cells(kernel[0]):
        r, c = row + i - kernel.shape[2] // 2, column + j - kernel.shape[3] // 2
        if (r, c) != (row, column) and (r, c) in cells(z):
            hidden = hidden + kernel[:, :, i, j] @ z[:, r, c]
    return predictor.output.weight[:, :, 0, 0] @ F.gelu(hidden) + predictor.output.bias


def multi_continuity(predictors, z, weights, discrepancy):
    def term(predictor, z, weights):
        errors = [delta(predict(predictor, z, r, c), z[:, r, c], discrepancy) for r, c in cells(z)]
        return aggregate(list(zip(weights.flatten(), errors, strict=True)))

    line = torch.stack(sequence(z, weights)[0], 1)[:, None]
    return {
        "1d": term(predictors.along_sequence, line, weights),
        "2d": term(predictors.across_map, z, weights),
    }


def total_variation(z, discrepancy):
    return {
        "horizontal": aggregate(
            [(1, delta(z[:, r, c], z[:, r, c - 1], discrepancy)) for r, c in cells(z) if c]
        ),
        "vertical": aggregate(
            [(1, delta(z[:, r, c], z[:, r - 1, c], discrepancy)) for r, c in cells(z) if r]
        ),
    }


def laplacian(z):
    values = [
        (z[:, r - 1, c] + z[:, r + 1, c] + z[:, r, c - 1] + z[:, r, c + 1] - 4 * z[:, r, c]).abs().mean()
        for r in range(1, z.shape[1] - 1)
        for c in range(1, z.shape[2] - 1)
    ]
    return {"laplacian": aggregate([(1, value) for value in values])}


def painted_weights(boxes, image_size, stride, gamma):
    """For boxes on whole pixels."""
    pixels = torch.ones(image_size)
    for x0, y0, x1, y1 in boxes:
        pixels[max(y0, 0) : max(y1, 0), max(x0, 0) : max(x1, 0)] = gamma
    return F.avg_pool2d(pixels[None], stride)[0]
