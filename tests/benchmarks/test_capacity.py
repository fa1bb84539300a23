"""The stand-in engine leans on the real one's insides, so it is run here."""

from benchmarks import capacity


def test_stand_in_workers_write_every_token(redis_program, tiny, monkeypatch):
    monkeypatch.setattr(capacity, "TOKENS_OUT", 4)
    workers, events_a_second, *_ = capacity.measure(tiny, workers=1, jobs_each=3)
    assert workers == "1" and events_a_second != "0"
