from gensweep.stages.job_runner import run_job
from gensweep.stages.summarize import summarize

if __name__ == "__main__":
    run_job(summarize)
