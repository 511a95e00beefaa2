from elasticjob.controller.failures import causes
from tests.integration.agent.test_agent import NOTES_ITS_ENVIRONMENT


def test_dollars_reach_the_script_as_typed_and_the_log_has_a_first_line(stage):
    typed = ["pa$$word", "$$$", "$(A)", "$A"]
    stage.write("train.py", NOTES_ITS_ENVIRONMENT)
    stage.launch("a", "torchrun", "train.py", *typed, "${local_rank}")
    stage.begin("a")
    assert stage.note("env0")["args"] == [*typed, "0"]
    first = stage.log("a").splitlines(keepends=True)[0]
    assert first == "elasticjob: Starting the command.\n"
    assert not causes.headline(first), "a silent command's failure is not blamed on that line"
