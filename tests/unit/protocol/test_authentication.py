import pytest

from elasticjob.protocol import authentication
from tests.support.keys import use_key


def test_each_job_and_each_purpose_has_its_own_key(tmp_path, monkeypatch):
    keys = set()
    for job in ("ours", "theirs", "ours"):
        use_key(tmp_path, job, monkeypatch.setenv)
        keys |= {authentication.job_key("one"), authentication.job_key("another")}
    assert len(keys) == 4


def test_a_pod_without_an_agent_finds_the_secret_where_it_is_mounted(tmp_path, monkeypatch):
    (tmp_path / "client.key").write_text("private")
    monkeypatch.setattr(authentication, "TLS_PATH", str(tmp_path))
    monkeypatch.setenv("ELASTICJOB_TLS", str(tmp_path))
    named = authentication.job_key(str(tmp_path))
    monkeypatch.delenv("ELASTICJOB_TLS")
    assert authentication.job_key(str(tmp_path)) == named


def test_a_job_whose_secret_is_missing_does_not_go_on_without_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTICJOB_TLS", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"client\.key"):
        authentication.job_key("any")
