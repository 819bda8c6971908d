from gensweep.stages.aggregate import aggregate
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(aggregate)
