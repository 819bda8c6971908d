from gensweep.stages.job_runner import run_job
from gensweep.stages.sample_dataset import sample_dataset

if __name__ == "__main__":
    run_job(sample_dataset)
