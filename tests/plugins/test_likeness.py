"""The likeness task."""

import shutil
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import images as image_io
from ppap_framework.files.images import to_pil
from ppap_plugins.tasks.likeness import Likeness


@pytest.fixture(scope="module")
def experts():
    return toys.train("likeness")


def write_images(directory, component):
    directory.mkdir()
    noise = 0.05 * torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(component))
    photos = toys.get_component_images()[component] + noise
    for index, photo in enumerate(photos):
        to_pil(photo).save(directory / f"{index}.png")
    return photos


def test_likeness_passes_check_task():
    testing.check_task("likeness", toys.create_classifier(16))


def test_samples_match_the_target_component_without_copying_a_photo(experts, tmp_path):
    photos = write_images(tmp_path / "photos", 3)
    images = ppap.sample(experts, tmp_path / "photos", n=24).images
    assert (toys.find_nearest_component(images) == 3).float().mean() > 0.8
    min_distance = torch.cdist(images.flatten(1), photos.flatten(1)).min()
    assert min_distance > 0.7 * torch.pdist(photos.flatten(1)).min()


def test_a_run_reads_a_directory_once_and_the_next_run_reads_it_again(tmp_path):
    directory = tmp_path / "photos"
    for component in (3, 1):
        write_images(directory, component)
        with patch.object(image_io, "photo", wraps=image_io.photo) as read_photo:
            result = ppap.run("likeness", str(directory), n=24, **toys.create_arguments())
        assert read_photo.call_count == 6 + 4  # six embeddings and four thumbnails
        assert (toys.find_nearest_component(result.images) == component).float().mean() > 0.7
        shutil.rmtree(directory)


def test_not_excludes_the_component_of_each_directory(experts, tmp_path):
    for component in (0, 1):
        write_images(tmp_path / str(component), component)
    target = ppap.Not(tmp_path / "0", tmp_path / "1")
    guided = toys.find_nearest_component(ppap.sample(experts, target, n=32).images)
    unguided = toys.find_nearest_component(ppap.sample(experts, target, n=32, strength=0).images)
    assert (guided < 2).sum() <= 1 < (unguided < 2).sum() / 4


def test_a_missing_or_empty_directory_raises_input_error(experts, tmp_path):
    for target, message in ((tmp_path / "absent", "no file or directory"), (tmp_path, "holds no images")):
        with pytest.raises(ppap.InputError, match=message):
            ppap.sample(experts, target)


@pytest.mark.parametrize("image_count", [1, 2, 3, 8, 200])
def test_statistics_contain_no_image_embedding(image_count):
    embeddings = F.normalize(torch.randn(image_count, 64, generator=torch.Generator().manual_seed(1)))
    statistics = Likeness().calibrate(embeddings.repeat(2, 1))
    mean, rows = statistics[:1], statistics[1:]
    top_component = torch.linalg.svd(rows).Vh[:1]
    candidates = F.normalize(torch.cat([statistics, mean + rows, top_component]))
    assert (embeddings @ candidates.T).abs().max() < 0.8


def test_statistics_preserve_the_mean_and_directional_standard_deviations():
    noise = torch.randn(600, 16, generator=torch.Generator().manual_seed(1))
    embeddings = 1 + noise * torch.logspace(-1, 1, 16)
    statistics = Likeness().calibrate(embeddings)
    torch.testing.assert_close(statistics[0], embeddings.mean(0))
    torch.testing.assert_close(statistics[1:].std(0), embeddings.std(0), rtol=0.12, atol=0)
