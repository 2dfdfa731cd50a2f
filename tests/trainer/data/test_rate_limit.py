import pytest

from meshwright.data import open_splits
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.tokenizing import Share
from tests.trainer.jobs import tiny_job


class Host:
    """Asks as fast as its limiter allows, by a clock of its own."""

    def __init__(self, **settings):
        self.now, self.notices = 0.0, []
        self.limiter = RateLimiter(report=self.notices.append, clock=lambda: self.now, **settings)

    def requests_in(self, seconds, is_waited_for):
        end, count = self.now + seconds, 0
        while self.now < end:
            self.now, count = self.now + self.limiter.reserve(is_waited_for), count + 1
        return count


@pytest.mark.parametrize(("hosts", "given", "rate"), [(1, None, 2500), (64, None, 2500), (64, 9000, 9000)])
def test_all_hosts_together_keep_to_the_rate_from_the_start_and_save_up_no_burst(hosts, given, rate):
    host = Host(hosts=hosts, reads_per_second=given)

    assert hosts * host.requests_in(2, True) == pytest.approx(2 * rate, rel=0.03)
    host.now += 10_000
    assert hosts * host.requests_in(2, True) == pytest.approx(2 * rate, rel=0.03)


def test_the_rate_doubles_in_twenty_minutes_only_if_batches_wait_for_it_and_the_user_hears_once():
    host = Host(hosts=500)

    host.requests_in(1200, False)
    assert (host.requests_in(100, False), host.notices) == (pytest.approx(500, abs=2), [])

    host.requests_in(1200, True)
    assert host.requests_in(100, False) == pytest.approx(1000, abs=3)
    assert ["raise data.reads_per_second" in notice.text for notice in host.notices] == [True]


def test_a_hosts_pace_is_its_share_of_the_jobs_rate():
    limiter = open_splits(tiny_job().replace("data", reads_per_second=1), Share(0, 1000)).limiter

    assert [limiter.reserve(False), limiter.reserve(False)] == [0, pytest.approx(1000, rel=0.1)]
