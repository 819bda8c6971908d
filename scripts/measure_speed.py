from gensweep.stages.job_runner import run_job
from gensweep.stages.measure_speed import measure_speed

if __name__ == "__main__":
    run_job(measure_speed, machine="alone")
