"""transformers' `generate`, one job at a time: what a stock RQ worker would run."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.targets.base import TokenCounts
from benchmarks.workloads import SAMPLING, Job, Workload


class GenerateTarget:
    name = "transformers"

    def __init__(self, model: str, dtype: str, device: str, job_limit: int | None) -> None:
        self.job_limit = job_limit
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def run(self, workload: Workload) -> list[TokenCounts]:
        return [self._generate(job) for job in workload.jobs]

    @torch.inference_mode()
    def _generate(self, job: Job) -> TokenCounts:
        prompt = torch.tensor([job.prompt], device=self._model.device)
        tokens = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            max_new_tokens=job.max_tokens,
            min_new_tokens=job.max_tokens,  # Its way to write past the end-of-text token.
            # Given a min_p of zero it would run the whole stage, to drop nothing.
            **{name: value for name, value in SAMPLING.items() if value},
        )
        return TokenCounts(len(job.prompt), len(tokens[0].tolist()) - len(job.prompt))
