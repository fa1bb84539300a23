from benchmarks.chart import DOCS, draw


def test_the_chart_shows_the_figures_on_the_page():
    assert (DOCS / "speed.svg").read_text() == draw((DOCS / "performance.md").read_text())
