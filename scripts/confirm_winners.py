from gensweep.stages.confirm_winners import confirm_winners
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(confirm_winners, machine="alone")
