"""The report that `evaluate` returns: its tables, plots, image grids and files."""

import base64
import html
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from ..experts.manifest import Manifest, format_table
from ..files import fingerprint, images
from ..files.output_directory import OutputDirectory
from ..files.paths import escape_surrogates
from ..guidance.guide import ResolvedGuide
from ..outputs.grid import Row, render_grid
from ..outputs.metadata import CUSTOM_LOSS_LABEL, encode_column, get_column_suffix
from ..outputs.result import Result
from ..outputs.result_grid import draw_target
from .intervals import KEY_SUFFIXES
from .scoring import ImageScores

JSON_FILE, HTML_FILE, SAMPLES_FILE = "report.json", "report.html", "samples.npz"
MAX_PRINTED_TARGETS = 20
HEADINGS = {
    "agreement": "{metric}",
    "loss": "guidance loss",
    "satisfied": "satisfied fraction",
    "chance": "baseline {metric}",
    "margin": "{metric} minus baseline",
    "change": "{metric} minus unguided",
    "variety": "diversity ratio",
    "invalid": "invalid fraction",
}
"""The printed heading of each metric that a guide has. Other keys are printed as they are."""
JOINT_KEY, JOINT_HEADING = "joint_satisfied", "jointly satisfied fraction"


def _get_grid_file_name(strength: float) -> str:
    return f"grid-{strength:.15g}.png"


def list_file_names(strengths: Iterable[float]) -> list[str]:
    """Return the names of a report's files, except for report.json."""
    return [HTML_FILE, SAMPLES_FILE, *map(_get_grid_file_name, strengths)]


def describe_target(guide: ResolvedGuide, index: int) -> str:
    """Return a short label for the target of image `index`."""
    if guide.guide.loss is not None:
        return CUSTOM_LOSS_LABEL
    target = guide.guide.targets[index % len(guide.targets)]
    source = getattr(target, "source", target)
    if fingerprint.is_file(source):
        return Path(source).name
    if isinstance(caption := draw_target(guide, index), str):
        return caption
    (encoded,) = encode_column([target])
    return f"target of image {index}" if json.dumps("in_memory") in str(encoded) else str(encoded)


def add_guide_suffix(key: str, index: int) -> str:
    """Return the key of a metric for the guide at `index`, as in metadata.jsonl: NAME, NAME_2, and so on."""
    return key + get_column_suffix(index)


def _select_guide_metrics(run: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return one guide's entries of a row of `runs`, under their keys without the guide suffix."""
    keys = {add_guide_suffix(name, index) + end: name + end for name in HEADINGS for end in KEY_SUFFIXES}
    return {keys[key]: value for key, value in run.items() if key in keys}


def _list_guides(data: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The report of a single guide describes it only at the top level."""
    return data.get("guides", [data])


def render_run_grid(
    guides: Sequence[ResolvedGuide],
    scores: Sequence[ImageScores],
    unguided: Sequence[ImageScores],
    footer: Sequence[str],
) -> Image.Image:
    """Render a run's first images, each with its targets, the judges' predictions and the unguided image."""
    previews = [rgb for rgb, _ in scores[0].previews]
    rows_above, rows_below = [], []
    for index, (guide, guide_scores) in enumerate(zip(guides, scores, strict=True)):
        suffix = f" {index + 1}" if len(guides) > 1 else ""
        rows_above.append(Row(f"target{suffix}", [draw_target(guide, i) for i in range(len(previews))]))
        predictions = [guide.teacher.task.draw(output) for _, output in guide_scores.previews]
        prediction_row = Row(f"predicted{suffix}", predictions)
        if isinstance(predictions[0], str):  # below its image, a caption would seem to label the next
            rows_above.append(prediction_row)
        else:
            captions = [f"{score:.2f}" for score in guide_scores.score[: len(previews)]]
            rows_below += [prediction_row, Row(f"score{suffix}", captions)]
    rows = [*rows_above, Row("unguided" if scores is unguided else "guided", previews), *rows_below]
    if scores is not unguided:
        rows.append(Row("unguided", [rgb for rgb, _ in unguided[0].previews]))
    return render_grid(rows, (previews[0].shape[1], previews[0].shape[2]), footer)


def _get_score_key(run: Mapping[str, Any]) -> str:
    return "agreement" if "agreement" in run else "loss"


def _format_estimate(row: Mapping[str, Any], key: str) -> str:
    if key not in row:
        return "-"
    low, high = row.get(f"{key}_low"), row.get(f"{key}_high")
    return f"{row[key]:.3g}" + ("" if low == high else f" [{low:.3g}, {high:.3g}]")


def format_run_summary(data: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Return a line with the score and baseline of each guide of the report `data`, for its row `run`."""
    lines = []
    for index, guide in enumerate(_list_guides(data)):
        metrics = _select_guide_metrics(run, index)
        key = _get_score_key(metrics)
        subject = f"strength {run['strength']:g}" + (f", {guide['name']}" if "name" in guide else "")
        score = f"{HEADINGS[key].format(metric=guide['metric'])} {_format_estimate(metrics, key)}"
        lines.append(f"{subject}: {score}, baseline {_format_estimate(metrics, 'chance')}")
    if JOINT_KEY in run:
        lines.append(f"{JOINT_HEADING} {_format_estimate(run, JOINT_KEY)}")
    return lines


def _format_strength_table(runs: Sequence[Mapping[str, Any]], metric_name: str = "") -> str:
    """Format one column for each run, and one row for each key."""
    keys = dict.fromkeys(key for run in runs[::-1] for key in run if not key.endswith(("_low", "_high")))
    headings = {key: heading.format(metric=metric_name) for key, heading in HEADINGS.items()}
    headings[JOINT_KEY] = JOINT_HEADING
    return format_table(
        [[headings.get(key, key), *(_format_estimate(run, key) for run in runs)] for key in keys]
    )


def _format_target_table(rows: Sequence[Mapping[str, Any]], score_key: str, metric_name: str) -> str:
    keys = [score_key, "chance", "change", "variety"]
    headings = [HEADINGS[key].format(metric=metric_name) for key in keys[2:]]
    table = [["target", "images", metric_name, f"unguided {metric_name}", *headings]]
    for row in rows:
        label = " ".join(row["target"].split())[:40]
        table.append([label, str(row["n"]), *(_format_estimate(row, key) for key in keys)])
    return format_table(table)


def _embed_png(alt_text: str, png: bytes) -> str:
    return f'<p><img alt="{alt_text}" src="data:image/png;base64,{base64.b64encode(png).decode()}"></p>'


@dataclass
class Report:
    """The result of `ppap.evaluate`. It prints as tables, and displays as HTML in a notebook."""

    data: dict[str, Any]
    """The content of report.json. `runs` has one row per strength, ascending from 0 (unguided), and `targets`
    one per strength and target. The confidence interval of NAME is NAME_low to NAME_high.
    With several guides, `guides` describes each, and the metrics of the second are NAME_2, and so on."""
    result: Result = field(repr=False)
    """The images at the requested strength."""
    manifests: Sequence[Manifest] = field(repr=False)
    """The manifest of each guide's experts."""
    grids: dict[float, Image.Image] = field(repr=False)
    """The image grid for each strength."""

    @property
    def guided(self) -> dict[str, float]:
        """The metrics at the requested strength."""
        return next(run for run in self.data["runs"] if run["strength"] == self.data["strength"])

    @property
    def unguided(self) -> dict[str, float]:
        """The metrics at strength 0."""
        return self.data["runs"][0]

    @property
    def targets(self) -> list[dict[str, Any]]:
        """The metrics of each target at the requested strength."""
        return [row for row in self.data["targets"] if row["strength"] == self.data["strength"]]

    def _get_guide_runs(self, index: int) -> list[dict[str, Any]]:
        return [
            {"strength": run["strength"], **_select_guide_metrics(run, index)} for run in self.data["runs"]
        ]

    def _get_score(self, index: int) -> tuple[str, str]:
        """Return the key and the printed name of the score of the guide at `index`."""
        key = _get_score_key(_select_guide_metrics(self.guided, index))
        return key, _list_guides(self.data)[index]["metric"] if key == "agreement" else "loss"

    def _format_guide_section(self, index: int, runs: Sequence[Mapping[str, Any]]) -> list[str]:
        _, metric_name = self._get_score(index)
        baseline = _list_guides(self.data)[index]["chance"]
        return [
            _format_strength_table(runs, metric_name),
            f"The baseline is the {metric_name} measured with {baseline}. Differences from unguided images "
            "are paired by seed.",
        ]

    def _format_joint_section(self) -> list[str]:
        guides = self.data["guides"]
        guide_keys = {
            add_guide_suffix(name, index) + end
            for index in range(len(guides))
            for name in HEADINGS
            for end in KEY_SUFFIXES
        }
        runs = [{key: run[key] for key in run if key not in guide_keys} for run in self.data["runs"]]
        lines = ["", "All guides:", _format_strength_table(runs)]
        for index, guide in enumerate(guides):
            if add_guide_suffix("satisfied", index) not in self.guided:
                lines.append(f"{guide['name']} has no threshold, so the joint fraction does not include it.")
        return lines

    def _format_target_section(self, index: int, max_target_count: int | None) -> list[str]:
        key, metric_name = self._get_score(index)
        name = _list_guides(self.data)[index].get("name")
        rows = [row for row in self.targets if row.get("guide") == name]
        if len(rows) < 2:
            return []
        shown = sorted(rows, key=lambda row: row.get(key, 0), reverse=key == "loss")[:max_target_count]
        subject = f"{len(shown)} of {len(rows)} targets" + (f" of {name}" if name else "")
        title = f"{subject} at strength {self.data['strength']:g}, worst first:"
        return ["", title, _format_target_table(shown, key, metric_name)]

    def _format_text(self, max_target_count: int | None) -> str:
        data = self.data
        best_of = f", best of {data['best_of']} when guided" if data["best_of"] > 1 else ""
        judge = "" if "guides" in data else f", judged by {data['judge']}"
        lines = [
            f"{data['n']} images, seed {data['seed']}{best_of}{judge}. "
            f"Brackets are {data['confidence']:.0%} confidence intervals."
        ]
        if "guides" in data:
            for index, guide in enumerate(data["guides"]):
                lines += ["", f"{guide['name']}, judged by {guide['judge']}:"]
                lines += self._format_guide_section(index, self._get_guide_runs(index))
            lines += self._format_joint_section()
        else:
            lines += self._format_guide_section(0, data["runs"])
        if data["extractor"]:
            lines.append(f"Distribution metrics compare with {data['reference']}, using {data['extractor']}.")
        else:
            lines.append(
                "Distribution metrics were not measured: pass real= or extractor=. Diversity uses pixels."
            )
        for index in range(len(self.manifests)):
            lines += self._format_target_section(index, max_target_count)
        return escape_surrogates("\n".join(lines))

    def __repr__(self) -> str:
        return self._format_text(MAX_PRINTED_TARGETS)

    def plot(self) -> bytes:
        """Plot the experts' validation score against log SNR, and the judge's score against strength.

        Returns:
            The figure as PNG data, with one row for each guide.
        """
        figure = Figure((10, 3.4 * len(self.manifests)), layout="constrained")
        for index, axes in enumerate(figure.subplots(len(self.manifests), 2, squeeze=False)):
            self._plot_guide(index, *axes)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    def _plot_guide(self, index: int, expert_axes: Axes, judge_axes: Axes) -> None:
        guide, runs = _list_guides(self.data)[index], self._get_guide_runs(index)
        key, metric = self._get_score(index)
        metric = metric.replace("$", r"\$")
        scores, floors = self.manifests[index].scores, self.manifests[index].floors
        for prefix, label in (("", "expert"), ("untouched_", "teacher on noisy images")):
            expert_axes.plot([getattr(score, prefix + key) for score in scores], "o-", label=label)
        expert_axes.set_xticks(range(len(scores)), [f"{floor:.1f}" for floor in floors[: len(scores)]])
        expert_axes.set(xlabel="minimum log SNR of the expert's range", ylabel=f"validation {metric}")
        expert_axes.set_title(guide.get("name", "").replace("$", r"\$"), loc="left")
        expert_axes.legend()
        strengths = [run["strength"] for run in runs]
        for name, style, label in ((key, "o-", "guided"), ("chance", "--", "baseline")):
            value, low, high = np.array([[run.get(name + s) for run in runs] for s in KEY_SUFFIXES], float)
            judge_axes.plot(strengths, value, style, label=label)
            judge_axes.fill_between(strengths, low, high, alpha=0.2)
        judge_axes.set(xlabel="strength", ylabel=f"judge's {metric}")
        judge_axes.legend()

    def _repr_html_(self) -> str:
        parts = [f"<pre>{html.escape(self._format_text(None))}</pre>", _embed_png("curves", self.plot())]
        for strength, grid in self.grids.items():
            parts.append(f"<h2>Strength {strength:g}</h2>")
            parts.append(_embed_png("targets and images", images.encode_png(grid)))
        summaries = "\n\n".join(manifest.format_summary() for manifest in self.manifests)
        summary = html.escape(escape_surrogates(summaries))
        return "".join([*parts, f"<h2>Experts and calibration</h2><pre>{summary}</pre>"])

    def save(self, out: str | Path, overwrite: bool = False) -> Path:
        """Write report.json, report.html, a grid for each strength, and samples.npz for ADM's evaluator.

        Args:
            out: The output directory.
            overwrite: Whether to replace a different report in that directory.

        Returns:
            The output directory.
        """
        page = f'<!doctype html><meta charset="utf-8"><title>PPAP report</title>{self._repr_html_()}'
        pixels = [
            images.quantize_to_uint8(rgb).permute(0, 2, 3, 1).numpy() for _, rgb in self.result.chunks()
        ]
        buffer = io.BytesIO()
        np.savez(buffer, np.concatenate(pixels))
        files = {HTML_FILE: page.encode(), SAMPLES_FILE: buffer.getvalue()}
        for strength, grid in self.grids.items():
            files[_get_grid_file_name(strength)] = images.encode_png(grid)
        directory = OutputDirectory(Path(out).expanduser(), JSON_FILE, self.data["id"], overwrite)
        return directory.save_files(files, self.data)
