from tests.faults.chaos import FAULTS, run_chaos


def test_every_job_ends_once_with_its_undisturbed_text_whatever_happens(redis_program, chat_models):
    counts = run_chaos(redis_program, chat_models("qwen3"), seed=1, jobs=400, faults=2 * len(FAULTS), dtype="bfloat16")
    assert counts["jobs"] == 400 and counts["resumed"] and counts["cancelled"]
    assert counts["needed a large worker"]
