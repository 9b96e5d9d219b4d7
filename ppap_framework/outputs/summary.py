"""Counts of the satisfied, unsatisfied and invalid images of a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .metadata import Annotation, get_column_suffix
from .run import Run


@dataclass(frozen=True)
class Summary:
    """The outcome of a run. A count that needs a missing teacher or threshold is None.

    Attributes:
        requested: The `n` of the run.
        images: The number of images in the result. Only `only_satisfied` can make it less than `requested`.
        satisfied: For each guide by name, the number of images that satisfy it.
        jointly_satisfied: The number of images that satisfy every guide that has a threshold.
        unsatisfied: The number of other images, including the blanked and non-finite ones.
        blanked: The number of images that the pipeline's safety checker replaced.
        non_finite: The number of images for which a teacher's output is not finite.
        rejected_attempts: The number of attempts that `only_satisfied` discarded.
    """

    requested: int
    images: int
    satisfied: dict[str, int | None]
    jointly_satisfied: int | None
    unsatisfied: int | None
    blanked: int
    non_finite: int | None
    rejected_attempts: int | None

    @classmethod
    def from_annotations(cls, run: Run, annotations: Iterable[Annotation]) -> "Summary":
        """Count the annotations of a result's images, without running a teacher."""
        columns = {
            guide.name: f"satisfied{get_column_suffix(index)}" for index, guide in enumerate(run.resolved)
        }
        # A key is present, even with a count of 0, only if some annotation defines it.
        counts: Counter[str] = Counter()
        for annotation in annotations:
            keys = annotation.keys() & {"attempt", "blanked", "non_finite", *columns.values()}
            counts.update({"images": 1, **{key: int(annotation[key]) for key in keys}})
            if flags := [annotation[column] for column in columns.values() if column in annotation]:
                counts.update(joint=int(all(flags)), unsatisfied=int(not all(flags)))
        rejected_attempts = None
        if run.max_attempts is not None:
            rejected_attempts = counts["attempt"] + (run.image_count - counts["images"]) * run.max_attempts
            counts.update(dict.fromkeys(["joint", "unsatisfied", "non_finite", *columns.values()], 0))
        return cls(
            requested=run.image_count,
            images=counts["images"],
            satisfied={name: counts.get(column) for name, column in columns.items()},
            jointly_satisfied=counts.get("joint"),
            unsatisfied=counts.get("unsatisfied"),
            blanked=counts["blanked"],
            non_finite=counts.get("non_finite"),
            rejected_attempts=rejected_attempts,
        )

    def format_lines(self) -> list[str]:
        """Return one sentence for each count that applies."""
        lines = []
        if self.rejected_attempts is not None:
            lines.append(
                f"{self.images} of {self.requested} requested images satisfy every guide; "
                f"{self.rejected_attempts} unsatisfied attempts were discarded."
            )
        elif self.jointly_satisfied is not None:
            condition = "their target" if len(self.satisfied) == 1 else "every guide"
            if None in self.satisfied.values():
                condition += " that has a threshold"
            evaluated_count = self.jointly_satisfied + (self.unsatisfied or 0)
            lines.append(
                f"{self.jointly_satisfied} of {evaluated_count} images "
                f"({self.jointly_satisfied / evaluated_count:.0%}) satisfy {condition}; "
                f"{self.unsatisfied} are unsatisfied."
            )
        if self.blanked:
            lines.append(f"The safety checker blanked {self.blanked} of {self.images} images.")
        if self.non_finite:
            lines.append(f"A teacher's output is not finite for {self.non_finite} of {self.images} images.")
        return lines

    def __str__(self) -> str:
        lines = self.format_lines()
        if len(self.satisfied) > 1 and self.rejected_attempts is None:
            counts = {name: count for name, count in self.satisfied.items() if count is not None}
            lines += [f"{count} satisfy {name}." for name, count in counts.items()]
        return " ".join(lines)
