from gensweep.stages.export_artifact import export_artifact
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(export_artifact)
