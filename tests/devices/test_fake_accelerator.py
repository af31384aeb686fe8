import pytest

from tests.devices import job
from tests.devices.fake_accelerator_checks import CHECKS
from tests.devices.scenarios import SCENARIOS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return job.launch_job(tmp_path_factory.mktemp("fake-accelerator"), "mockdevice", "deterministic")


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in CHECKS + SCENARIOS])
@pytest.mark.slow
def test_scenario_passes_on_the_fake_accelerator(outcomes, name):
    job.assert_passed(outcomes[name])
