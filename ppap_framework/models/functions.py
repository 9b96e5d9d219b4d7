"""A Python function as a teacher, passed as an object or as a reference such as `my_module:function`."""

import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..contracts.backbone import Backbone
from ..errors import ModelError, ResourceError, format_exception
from ..files import cache, fingerprint, images, storage

NAMED = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")


class FunctionBackbone(Backbone):
    """Wraps a callable from a PIL image to a number or an array. Copies share the callable."""

    resizable = False
    differentiable = False
    batched = False

    def __init__(self, function: Callable[[Image.Image], Any]) -> None:
        super().__init__()
        self.function = function
        self._output_shapes: dict[torch.Size, torch.Size] = {}

    def __deepcopy__(self, memo: Any) -> "FunctionBackbone":
        backbone = FunctionBackbone(self.function)
        backbone._output_shapes = self._output_shapes
        return backbone

    def hash_function(self) -> Any:
        """Return a digest of the function's code, constants, attributes and bound arguments."""
        function = self.function
        bound = [function.args, function.keywords] if isinstance(function, partial) else None
        return [fingerprint.hash_code(function, [function]), fingerprint.hash_content(bound)]

    def forward(self, rgb: Tensor) -> Tensor:
        """Call the function on each image.

        Args:
            rgb: (batch, 3, H, W) in [0, 1], rounded to 8 bits for the function.

        Returns:
            (batch, ...) on the CPU, in float64 because scores may differ only in their last digits.

        Raises:
            ModelError: The function raises an exception, or returns a non-finite value or another shape
                than for an earlier image of the same size.
        """
        return torch.stack([self._call_function(image) for image in rgb])

    def _call_function(self, rgb: Tensor) -> Tensor:
        try:
            output = self.function(images.to_pil(rgb))
        except Exception as error:
            raise self._create_error(f"failed ({format_exception(error)})", rgb) from error
        try:
            array_like = output.detach().cpu().double() if isinstance(output, Tensor) else output
            values = torch.from_numpy(np.asarray(array_like, dtype=np.float64).copy())
        except (TypeError, ValueError, OverflowError):
            values = torch.tensor(torch.nan)
        if not values.numel() or not values.isfinite().all():
            raise self._create_error(f"returned {output!r:.60}, where a finite number is needed,", rgb)
        expected_shape = self._output_shapes.setdefault(rgb.shape, values.shape)
        if values.shape != expected_shape:
            shapes = f"{tuple(values.shape)}, after shape {tuple(expected_shape)} for earlier images,"
            raise self._create_error(f"returned shape {shapes}", rgb)
        return values

    def _create_error(self, problem: str, rgb: Tensor) -> ModelError:
        """Save the image in the cache, and return an error that names its file."""
        digest = fingerprint.hash_tensors(images.quantize_to_uint8(rgb))
        path = cache.get_cache_directory() / "failed" / f"{digest}.png"
        try:
            storage.write_atomically(path, images.encode_png(images.to_pil(rgb)))
            description = f"the image {path}"
        except ResourceError:
            description = "an image that could not be saved in the cache"
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        return ModelError(
            f"The backbone {name} {problem} on {description}. It must return finite values of one shape for "
            "any image, including noise. Finished labels are kept, and the same command resumes."
        )


def _import_file(file: Path) -> ModuleType:
    """Import `file` under its own name, or under a unique name if that belongs to another module."""
    name = file.stem
    spec = find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not (spec and spec.origin and Path(spec.origin).resolve() == file):
        name = f"backbone_{cache.compute_digest(file)}"
        if name not in sys.modules:
            spec = spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
    return import_module(name)


def import_callable(reference: str) -> Any:
    """Import the function or model that a reference names.

    Args:
        reference: `my_module:function` or `directory/file.py:function`.

    Returns:
        The callable, or None if `reference` has another form or its module does not exist.

    Raises:
        ModelError: The file is missing, the import fails, or the attribute is not callable.
    """
    if not (match := NAMED.fullmatch(reference)):
        return None
    module, package = match["module"], match["module"].partition(".")[0]
    file = Path(module).expanduser().resolve() if module.endswith(".py") else None
    if file and not file.is_file():
        raise ModelError(f"There is no file {file}.")
    directory = file.parent if file else Path.cwd()
    is_local = file or (directory / f"{package}.py").is_file() or (directory / package).is_dir()
    if is_local and str(directory) not in sys.path:
        sys.path.insert(0, str(directory))  # Not removed: the function may import modules when it is called.
    invalidate_caches()
    if not file and package not in sys.modules and not find_spec(package):
        return None
    try:
        attribute = attrgetter(match["name"])(_import_file(file) if file else import_module(module))
    except (Exception, SystemExit) as error:
        raise ModelError(f"Cannot import {reference} ({format_exception(error)}).") from error
    if not callable(attribute):
        type_name = type(attribute).__name__
        raise ModelError(f"{reference} is a {type_name}, not a function or a model.")
    return attribute
