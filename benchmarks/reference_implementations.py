"""Published recipes, rebuilt from their stated figures in plain PyTorch and scikit-learn.

They do not import digitlab and are deliberately untuned. Times cover fitting, not data loading.
"""

import itertools
import time

import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NOTEBOOK_IMAGE_COUNT = 540_000  # ten epochs of 54,000 rows
AIRBENCH_EPOCHS, AIRBENCH_BATCH_SIZE = 8, 2000


def _to_tensors(split):
    return torch.from_numpy(split[0])[:, None] / 255, torch.from_numpy(split[1]).long()


def _time_training(network, optimizer, batches, device, schedule=None):
    start = time.perf_counter()
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        if schedule:
            schedule.step()
    loss.item()  # waits for a GPU to finish
    return time.perf_counter() - start


def measure_speed_record(train, test, device):
    """tuomaso/train_mnist_fast: one epoch at batch 256. Returns seconds and test accuracy."""
    images, labels, test_images, test_labels = (
        tensor.to(device) for tensor in (*_to_tensors(train), *_to_tensors(test))
    )
    mean, std = images.mean(), images.std()
    batches = list(zip(((images - mean) / std).split(256), labels.split(256), strict=True))
    for count in (5, len(batches)):  # the first pass only warms the kernels up
        features = [nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU()]
        network = nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
        optimizer = torch.optim.Adam(network.parameters(), 1e-2, (0.7, 0.9))
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, len(batches), cycle_momentum=False)
        seconds = _time_training(network, optimizer, batches[:count], device, cycle)
    with torch.no_grad():
        predictions = torch.cat([network(batch) for batch in ((test_images - mean) / std).split(500)]).argmax(1)
    return seconds, (predictions == test_labels).float().mean().item()


def _build_conv_block(inputs, outputs, kernel):
    return [nn.Conv2d(inputs, outputs, kernel, padding="same"), nn.BatchNorm2d(outputs), nn.ReLU()]


def _measure_throughput(network, optimizer, train, row_count, batch_size, augment, device):
    for count in (256, row_count):  # the first pass only warms the kernels up
        loader = DataLoader(TensorDataset(*_to_tensors([array[:count] for array in train])), batch_size, shuffle=True)
        seconds = _time_training(network, optimizer, ((augment(images), labels) for images, labels in loader), device)
    return row_count / seconds


def measure_deep_throughput(train, device):
    """The notebooks' deep-5x5, with per-image augmentation. Returns images per second."""
    from torchvision.transforms import Compose, RandomAffine, RandomRotation

    sizes, transform = (1, 64, 128, 256, 256), Compose([RandomRotation(10), RandomAffine(0, (0.1, 0.1))])
    blocks = [
        layer for index in range(4) for layer in (*_build_conv_block(*sizes[index : index + 2], 5), nn.MaxPool2d(2))
    ]
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10)]
    network = nn.Sequential(*blocks, *head).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=1e-4)
    return _measure_throughput(
        network, optimizer, train, 2560, 64, lambda batch: torch.stack([*map(transform, batch)]), device
    )


def measure_three_block_throughput(train, device):
    """The notebooks' three-block, with one affine transform per batch. Returns images per second."""
    from torchvision.transforms import RandomAffine

    layers = []
    for block in ([(1, 32), (32, 32)], [(32, 64), (64, 64)], [(64, 128)]):
        layers += [
            *(layer for sizes in block for layer in _build_conv_block(*sizes, 3)),
            nn.MaxPool2d(2),
            nn.Dropout2d(0.15),
        ]
    head = [nn.Flatten(), nn.Linear(1152, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)]
    network = nn.Sequential(*layers, *head).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-4)
    return _measure_throughput(network, optimizer, train, 7680, 128, RandomAffine(10, (0.1, 0.1), (0.9, 1.1)), device)


def _build_airbench_network(images, class_count):
    """`images` are standardized, and give the whitening filters. The output must be divided by 256."""
    patches = nn.functional.unfold(images[:5000], 2).transpose(1, 2).flatten(0, 1)
    variances, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (eigenvectors * (variances + 5e-4).rsqrt()).T
    whitening = nn.Conv2d(3, 24, 2)
    whitening.weight.requires_grad_(False).copy_(torch.cat([filters, -filters]).view(24, 3, 2, 2))
    layers = [whitening, nn.GELU()]
    for index, (inputs, outputs) in enumerate(itertools.pairwise((24, 64, 64, 256, 256, 256, 256))):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        nn.init.dirac_(convolution.weight.data[:inputs])
        norm = nn.BatchNorm2d(outputs, eps=1e-12, momentum=0.4)
        norm.weight.requires_grad_(False)
        layers += [convolution, *([] if index % 2 else [nn.MaxPool2d(2)]), norm, nn.GELU()]
    head = nn.Linear(256, class_count, bias=False)
    head.weight.data /= head.weight.data.std()
    network = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), head)
    return network.to(images.device, memory_format=torch.channels_last)


@torch.no_grad()
def _apply_muon_update(weight, velocity, learning_rate, dtype):
    """Nesterov momentum of 0.6, three Newton-Schulz iterations, and a weight renormalized to unit filters."""
    velocity.mul_(0.6).add_(weight.grad)
    update = (weight.grad + 0.6 * velocity).flatten(1).to(dtype)
    update = update / (update.norm() + 1e-7)
    for _ in range(3):
        gram = update @ update.T
        update = 3.4445 * update + (-4.775 * gram + 2.0315 * gram @ gram) @ update
    weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=learning_rate)


def _iterate_airbench_batches(images, labels, batch_size):
    """Yields (epoch, images, labels), with shifts of up to 2 pixels and flips that alternate by epoch."""
    device, padded = images.device, nn.functional.pad(images, (2, 2, 2, 2), "reflect").permute(0, 2, 3, 1)
    flip_phases, pixel_indices = torch.randint(2, (len(images), 1), device=device), torch.arange(32, device=device)
    for epoch in range(AIRBENCH_EPOCHS):
        order = torch.randperm(len(images), device=device)[: len(images) // batch_size * batch_size]
        for rows in order.view(-1, batch_size):
            y, x = torch.randint(5, (2, batch_size, 1), device=device) + pixel_indices
            x = torch.where(flip_phases[rows] == epoch % 2, x.flip(1), x)
            yield epoch, padded[rows[:, None, None], y[:, :, None], x[:, None]].permute(0, 3, 1, 2), labels[rows]


def _autocast(device, dtype):
    return torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32)


def _train_airbench(images, labels, dtype, max_steps=None):
    """Returns the network, the seconds that its steps took, and the number of images in them."""
    batch_size = min(AIRBENCH_BATCH_SIZE, len(images))
    step_count = AIRBENCH_EPOCHS * (len(images) // batch_size)
    network = _build_airbench_network(images, int(labels.max()) + 1)
    norm_biases = [layer.bias for layer in network if isinstance(layer, nn.BatchNorm2d)]
    velocities = {layer.weight: torch.zeros_like(layer.weight) for layer in network[1:] if isinstance(layer, nn.Conv2d)}
    groups = [([network[0].bias], 0.053), (norm_biases, 0.053), ([network[-1].weight], 0.67)]
    optimizer = torch.optim.SGD(
        [{"params": weights, "lr": rate, "weight_decay": 2e-6 * batch_size / rate} for weights, rate in groups],
        momentum=0.85,
        nesterov=True,
    )
    # Each learning rate decays linearly to zero: the whitening bias's over three epochs, after which it is frozen.
    decay_steps = 3 * step_count // AIRBENCH_EPOCHS, step_count, step_count
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, [lambda step, length=length: max(0, 1 - step / length) for length in decay_steps]
    )
    muon_dtype = torch.float32 if dtype == torch.float32 else torch.bfloat16
    batches = itertools.islice(_iterate_airbench_batches(images, labels, batch_size), max_steps)
    start = time.perf_counter()
    for step, (epoch, batch, batch_labels) in enumerate(batches):
        network[0].bias.requires_grad_(epoch < 3)
        with _autocast(images.device, dtype):
            logits = network(batch).float() / 256
        loss = nn.functional.cross_entropy(logits, batch_labels, label_smoothing=0.2, reduction="sum")
        loss.backward()
        for weight, velocity in velocities.items():
            _apply_muon_update(weight, velocity, 0.24 * (1 - step / step_count), muon_dtype)
        optimizer.step()
        schedule.step()
        network.zero_grad()
    loss.item()  # waits for a GPU to finish
    return network, time.perf_counter() - start, (step + 1) * batch_size


def _standardize_color_splits(splits, device):
    """Returns (images, labels) for each split, standardized by the first split's channel statistics."""
    pixels = [torch.from_numpy(images).to(device).permute(0, 3, 1, 2) / 255 for images, _ in splits]
    std, mean = torch.std_mean(pixels[0], (0, 2, 3), keepdim=True)
    return [
        ((images - mean) / std, torch.from_numpy(labels).to(device).long())
        for images, (_, labels) in zip(pixels, splits, strict=True)
    ]


def measure_airbench_throughput(train, device, dtype=torch.float32, step_count=3):
    """The first `step_count` steps of `measure_airbench`. Returns images per second."""
    [(images, labels)] = _standardize_color_splits([train], device)
    for count in (1, step_count):  # the first pass only warms the kernels up
        _, seconds, image_count = _train_airbench(images, labels, dtype, count)
    return image_count / seconds


def measure_airbench(train, test, device, dtype=torch.float32):
    """KellerJordan/cifar10-airbench's airbench94_muon, for 32x32 color images. Returns seconds and test accuracy.

    The original runs in fp16 under `torch.compile`; this one is eager, with autocast to `dtype`.
    """
    (images, labels), (test_images, test_labels) = _standardize_color_splits([train, test], device)
    _train_airbench(images, labels, dtype, max_steps=1)  # only warms the kernels up
    network, seconds, _ = _train_airbench(images, labels, dtype)
    network.eval()
    predictions = []
    with torch.no_grad(), _autocast(device, dtype):
        for batch in nn.functional.pad(test_images, (1, 1, 1, 1), "reflect").split(AIRBENCH_BATCH_SIZE):
            # Six views: both orientations of the image, with twice the weight, and of its two diagonal shifts.
            views = [(batch[:, :, offset : offset + 32, offset : offset + 32], 1 + offset % 2) for offset in range(3)]
            logits = sum(weight * (network(view).float() + network(view.flip(3))) for view, weight in views)
            predictions.append(logits.argmax(1))
    return seconds, (torch.cat(predictions) == test_labels).float().mean().item()


def measure_classical(train, test):
    """The notebooks' baselines: PCA, a 3-fold grid on 10,000 rows, a refit on 80% of the rows, and scoring.

    Returns seconds and test accuracy for each model.
    """
    rows, test_rows = (_to_tensors(split)[0].flatten(1).numpy() for split in (train, test))
    rows, _, labels, _ = train_test_split(rows, train[1], test_size=0.2, random_state=42, stratify=train[1])
    pca = PCA(0.95)
    rows, test_rows, results = pca.fit_transform(rows), pca.transform(test_rows), {}
    for name, model, grid in (
        ("knn", KNeighborsClassifier(n_jobs=-1), {"n_neighbors": [3, 5, 7, 11]}),
        ("svm", SVC(), {"C": [1, 10], "gamma": ["scale", "auto"]}),
        ("forest", RandomForestClassifier(n_jobs=-1), {"n_estimators": [100, 200], "max_depth": [None, 30]}),
    ):
        start = time.perf_counter()
        best = GridSearchCV(model, grid, cv=3, n_jobs=-1, refit=False).fit(rows[:10_000], labels[:10_000]).best_params_
        accuracy = model.set_params(**best).fit(rows, labels).score(test_rows, test[1])
        results[name] = time.perf_counter() - start, accuracy
    return results
