from gensweep.stages.download_model import download_model
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(download_model)
