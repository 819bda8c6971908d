from gensweep.stages.job_runner import run_job
from gensweep.stages.render_report import render_report

if __name__ == "__main__":
    run_job(render_report)
