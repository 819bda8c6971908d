from gensweep.stages.job_runner import run_job
from gensweep.stages.measure_quality import measure_quality

if __name__ == "__main__":
    run_job(measure_quality)
