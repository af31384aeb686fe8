import pytest


@pytest.fixture
def render_figures():
    """Render the figures of reports, which `_skip_rendering` otherwise skips."""


@pytest.fixture(autouse=True)
def _skip_rendering(request, monkeypatch):
    """Rendering takes a third of a short run. Figures are still built, and the rest of the report is written."""
    if "render_figures" not in request.fixturenames:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
