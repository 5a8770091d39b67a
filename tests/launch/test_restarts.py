"""`--fresh` sets aside the run of another job, and never that of the job which is being restarted."""

import pytest

from harness.records import run_folder


def attempt(run, monkeypatch, agents=(), **environment):
    """Start with --fresh, and return whether the run that was there is continued."""
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        with run_folder.claim(run, True, set(agents)):
            continued = (run / run_folder.RUN_RECORD).exists()
            (run / run_folder.RUN_RECORD).touch()
    return continued


def test_torchruns_changes_of_membership_continue_although_its_count_stays_zero(tmp_path, monkeypatch):
    jobs = ["ab", "bc", "cd", "xy"]
    assert [attempt(tmp_path / "run", monkeypatch, agents, TORCHELASTIC_RESTART_COUNT=0) for agents in jobs] == [
        *(False, True, True),
        False,
    ]


def test_a_restart_of_an_attempt_that_never_reached_the_folder_still_starts_anew(tmp_path, monkeypatch):
    attempt(tmp_path / "run", monkeypatch, "a", SLURM_JOB_ID=1)
    assert not attempt(tmp_path / "run", monkeypatch, "b", TORCHELASTIC_RESTART_COUNT=1)
    assert not attempt(tmp_path / "run", monkeypatch, SLURM_JOB_ID=2, SLURM_RESTART_COUNT=1)
    assert attempt(tmp_path / "run", monkeypatch, SLURM_JOB_ID=2, SLURM_RESTART_COUNT=2)


def test_a_second_command_in_one_slurm_job_starts_anew(tmp_path, monkeypatch):
    assert [attempt(tmp_path / "run", monkeypatch, SLURM_JOB_ID=1) for _ in range(2)] == [False, False]


@pytest.mark.parametrize("count", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_a_restart_continues_a_folder_of_format_1(tmp_path, monkeypatch, count):
    (tmp_path / run_folder.RUN_RECORD).touch()
    assert attempt(tmp_path, monkeypatch, "a", **{count: 1})
