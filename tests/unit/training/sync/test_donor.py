import pytest

from elasticjob.training.sync.donor import Choice, RankReport, choose_donor

NEW = RankReport(0)


@pytest.mark.parametrize(
    ("reports", "reported", "choice"),
    [
        pytest.param([NEW, NEW], 0, Choice(0, True, 0), id="a first start"),
        pytest.param([RankReport(0, dirty=True), NEW], 0, Choice(1, True, 0), id="a first hand-over was cut short"),
        pytest.param(
            [RankReport(7, 1), RankReport(8, 1), RankReport(8, 1), NEW], 5, Choice(1, False, 8), id="the most advanced"
        ),
        pytest.param([RankReport(8, 1, dirty=True), RankReport(7, 1)], 5, Choice(1, False, 8), id="never a dirty one"),
        pytest.param([RankReport(9, 1), RankReport(6, 2)], 6, Choice(1, False, 6), id="an abandoned history"),
        pytest.param([RankReport(3, 1, checkpoint=6)], 7, Choice(0, True, 7), id="a spare behind the checkpoint"),
        pytest.param(
            [RankReport(6, 1, checkpoint=6)], 6, Choice(0, False, 6), id="memory before the same step on disk"
        ),
        pytest.param([RankReport(8, 1, dirty=True), NEW], 0, Choice(None, True, 8), id="all holders are dirty"),
        pytest.param([NEW, NEW], 5, Choice(None, True, 5), id="all holders are gone"),
    ],
)
def test_whose_state_a_round_goes_on_from(reports, reported, choice):
    assert choose_donor(reports, reported) == choice
