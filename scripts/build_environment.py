from gensweep.stages.build_environment import build_environment
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(build_environment)
