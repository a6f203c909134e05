from tests.fakes.simulation import finish_run as finish_run
