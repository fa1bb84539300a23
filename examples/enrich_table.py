"""Adds columns to a table of reviews, from JSON that a model writes and pydantic validates.

Start a worker, set GENQ_REDIS_URL and GENQ_MODEL, and run:

    python examples/enrich_table.py examples/reviews.csv > enriched.csv

For a file that is too large for memory, or a run that must survive being killed, use `genq batch`.
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from genq import Client, Job, JobFailed, Request, Sampling


class Analysis(BaseModel):
    """Each field becomes a column."""

    summary: str = Field(max_length=80)
    sentiment: Literal["positive", "negative", "mixed"]


def request_for(review: str) -> Request:
    # The schema limits what the model can write, but the model never sees it. So the prompt says what is wanted.
    prompt = f"Review: {review}\n\nGive a short summary of this review and its sentiment, as JSON."
    sampling = Sampling(json_schema=Analysis, temperature=0, max_tokens=200)
    return Request(messages=[{"role": "user", "content": prompt}], sampling=sampling)


def new_columns(job: Job) -> dict[str, str]:
    """Waits for the job. A row that fails gets the reason, and does not stop the others."""
    try:
        return job.result().parse(Analysis).model_dump()
    except (JobFailed, ValueError) as error:  # `parse` raises ValueError if the answer was cut off.
        return {"error": str(error)}


def main(table: Path) -> None:
    with table.open(newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        columns = [*reader.fieldnames, *Analysis.model_fields, "error"]
        rows = list(reader)

    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    with Client() as client:
        # Every row is queued before any is awaited, so the workers can run them together.
        jobs = client.submit_many(request_for(row["review"]) for row in rows)
        for row, job in zip(rows, jobs, strict=True):
            writer.writerow(row | new_columns(job))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
