from gensweep.stages.job_runner import run_job
from gensweep.stages.score_records import score_records

if __name__ == "__main__":
    run_job(score_records)
