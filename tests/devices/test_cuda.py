import pytest

from tests.devices import job
from tests.devices.device_config import SETTINGS
from tests.devices.scenarios import SCENARIOS

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=SETTINGS)
def outcomes(request, tmp_path_factory):
    return job.launch_job(tmp_path_factory.mktemp("cuda"), "cuda", request.param)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario_passes_on_cuda(outcomes, name):
    job.assert_passed(outcomes[name])
