from gensweep.stages.check_outputs import check_outputs
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(check_outputs)
