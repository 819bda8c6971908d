from gensweep.stages.encode_prompts import encode_prompts
from gensweep.stages.job_runner import run_job

if __name__ == "__main__":
    run_job(encode_prompts)
