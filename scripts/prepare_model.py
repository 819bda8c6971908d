from gensweep.stages.job_runner import run_job
from gensweep.stages.prepare_model import prepare_model

if __name__ == "__main__":
    run_job(prepare_model)
